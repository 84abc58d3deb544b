"""SigLIP, the vision tower of SmolVLM and Gemma 3, and the projector that each puts after it."""

import math

from weightmill.losses import refuse
from weightmill.models.gguf.draft import Draft
from weightmill.models.vision.tower import CHANNELS, Projector, Source, Tower, add_tower
from weightmill.tensors.recipes.arithmetic import add_one

_DEFAULTS = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12},
    **{"num_attention_heads": 12, "image_size": 224, "patch_size": 16},
    **{"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
_HARMLESS = ("vision_use_head", "use_base_siglip", "size", "max_image_size", "tie_word_embeddings")
# Where the releases of transformers have kept the tower.
_PREFIXES = ("vision_tower.vision_model.", "vision_tower.", "vision_model.")


def _siglip(file: Draft, source: Source) -> tuple[Tower, int]:
    """Also gives the patches along one side of a picture."""
    size, norm_eps = source.vision.size("image_size"), source.vision.number("layer_norm_eps")
    tower = add_tower(file, source.vision, size, norm_eps)
    d, d_ff, patch, side = tower.d_model, tower.d_ff, tower.patch, size // tower.patch
    source.vision.require(side, "patch_size must not exceed image_size")
    source.vision.problems.raise_if_any()
    ends = file.within("v.", "embeddings.")
    ends.copy("patch_embd", "patch_embedding", d, CHANNELS, patch, patch, bias=True, f32=True)
    ends.copy("position_embd", "position_embedding", side**2, d, f32=True)
    up, down = tower.up_and_down
    for number in range(tower.n_layer):
        layer = file.within(f"v.blk.{number}.", f"encoder.layers.{number}.")
        layer.copy("ln1", "layer_norm1", d, bias=True)
        for role in ("q", "k", "v", "out"):
            layer.copy(f"attn_{role}", f"self_attn.{role}_proj", d, d, bias=True)
        layer.copy("ln2", "layer_norm2", d, bias=True)
        layer.copy(up, "mlp.fc1", d_ff, d, bias=True)
        layer.copy(down, "mlp.fc2", d, d_ff, bias=True)
    file.copy("v.post_ln", "post_layernorm", d, bias=True)
    file.saved.ignore("head.")  # SigLIP's own pooling, which neither model uses
    return tower, side


def _smolvlm(file: Draft, source: Source) -> None:
    """Each square of patches is joined into one vector, and a large picture is cut into tiles."""
    (tower, side), images = _siglip(file, source), source.images
    square, size = source.config.size("scale_factor", 2), source.vision.size("image_size")
    source.config.require(side % square == 0, "scale_factor must divide the patches of a side")
    tile = images.section("max_image_size").size("longest_edge", size)
    if tile != size:
        images.unsupported(f"max_image_size is {tile}, and llama.cpp's tiles are the image_size.")
    longest = images.section("size").size("longest_edge", 4 * tile)
    file.writer.add_clip_projector_type("idefics3")
    file.writer.add_vision_projector_scale_factor(square)
    # At a size of 0, llama.cpp cuts no tiles and shows only the whole picture.
    file.writer.add_vision_preproc_image_size(longest * images.flag("do_image_splitting", True))
    shape = (source.width, tower.d_model * square**2)
    file.copy("mm.model.fc", "connector.modality_projection.proj", *shape)


def _gemma3(file: Draft, source: Source) -> None:
    """Each square of patches is averaged, normed and projected."""
    tower, patches = _siglip(file, source)
    tokens = source.config.size("mm_tokens_per_image", 256)
    side = math.isqrt(tokens)
    source.config.require(
        side**2 == tokens and patches % side == 0,
        "mm_tokens_per_image must be a square whose side divides the patches'",
    )
    if source.images.flag("do_pan_and_scan"):
        refuse("pictures", "do_pan_and_scan is set, and llama.cpp scales a picture to one square.")
    file.writer.add_clip_projector_type("gemma3")
    file.writer.add_vision_projector_scale_factor(patches // side)
    projector = file.within("mm.", "multi_modal_projector.mm_")
    projector.copy("soft_emb_norm", "soft_emb_norm", tower.d_model, step=add_one)
    # llama.cpp transposes it as it runs, which it cannot do to quantised blocks.
    matrix = projector.take("input_projection_weight", tower.d_model, source.width)
    projector.put("input_projection", matrix, f32=True)


SMOLVLM = Projector(
    "SmolVLM",
    _smolvlm,
    ("vision_model", "connector"),
    {**_DEFAULTS, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    width=4096,
    harmless=_HARMLESS,
    prefixes=_PREFIXES,
)
GEMMA3 = Projector(
    "Gemma 3",
    _gemma3,
    ("vision_tower", "multi_modal_projector"),
    _DEFAULTS,
    width=2304,
    harmless=_HARMLESS,
    prefixes=_PREFIXES,
)
