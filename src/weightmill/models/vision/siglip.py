"""SigLIP, the vision tower of SmolVLM and Gemma 3, and the projector that each puts after it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import ACTIVATIONS
from weightmill.models.reading.fields import MOST_LAYERS, Fields
from weightmill.tensors.recipes.arithmetic import add_one

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
HARMLESS = ("vision_use_head", "use_base_siglip", "size", "max_image_size", "tie_word_embeddings")
# Where the releases of transformers have kept the tower, with or without "model." before it.
PREFIXES = ("vision_tower.vision_model.", "vision_tower.", "vision_model.")
CHANNELS = 3


@dataclass(frozen=True)
class Tower:
    n_layer: int
    d_model: int
    n_head: int
    d_ff: int
    image_size: int
    patch_size: int
    norm_eps: float
    activation: str

    @property
    def side(self) -> int:
        """The patches along one side of a picture."""
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class Projector:
    title: str
    defaults: Mapping[str, Any]  # of vision_config
    # Takes the file, the tower, the whole config, the image processor's, and the text's width.
    place: Callable[[Draft, Tower, Fields, Fields, int], None]


def read_tower(fields: Fields) -> Tower:
    tower = Tower(
        n_layer=fields.size("num_hidden_layers", most=MOST_LAYERS),
        d_model=fields.size("hidden_size"),
        n_head=fields.size("num_attention_heads"),
        d_ff=fields.size("intermediate_size"),
        image_size=fields.size("image_size"),
        patch_size=fields.size("patch_size"),
        norm_eps=fields.number("layer_norm_eps", zero=True),
        activation=fields.choice("hidden_act", ACTIVATIONS),
    )
    fields.size("num_channels", least=CHANNELS, most=CHANNELS)
    fields.require(tower.d_model % tower.n_head == 0, "hidden_size must divide among the heads")
    fields.require(tower.side, "patch_size must not exceed image_size")
    return tower


def place_tower(file: Draft, tower: Tower) -> None:
    writer, d, d_ff, patch = file.writer, tower.d_model, tower.d_ff, tower.patch_size
    if tower.activation not in ("gelu", "gelu_tanh"):
        file.refuse(f"the activation {tower.activation}")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_image_size(tower.image_size)
    writer.add_vision_patch_size(patch)
    writer.add_vision_embedding_length(d)
    writer.add_vision_feed_forward_length(d_ff)
    writer.add_vision_block_count(tower.n_layer)
    writer.add_vision_head_count(tower.n_head)
    writer.add_vision_attention_layernorm_eps(tower.norm_eps)
    writer.add_vision_use_gelu(True)

    ends = file.within("v.", "embeddings.")
    ends.copy("patch_embd", "patch_embedding", d, CHANNELS, patch, patch, bias=True, f32=True)
    ends.copy("position_embd", "position_embedding", tower.side**2, d, f32=True)
    # Old files had these two names swapped, and llama.cpp takes square matrices for such a file's.
    up, down = ("ffn_down", "ffn_up") if d_ff == d else ("ffn_up", "ffn_down")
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


def _smolvlm(file: Draft, tower: Tower, config: Fields, images: Fields, width: int) -> None:
    """Each square of patches is joined into one vector, and a large picture is cut into tiles."""
    square = config.size("scale_factor", 2)
    config.require(tower.side % square == 0, "scale_factor must divide the patches of a side")
    tile = images.section("max_image_size").size("longest_edge", tower.image_size)
    if tile != tower.image_size:
        images.unsupported(f"max_image_size is {tile}, and llama.cpp's tiles are the image_size.")
    longest = images.section("size").size("longest_edge", 4 * tile)
    file.writer.add_clip_projector_type("idefics3")
    file.writer.add_vision_projector_scale_factor(square)
    # At a size of 0, llama.cpp cuts no tiles and shows only the whole picture.
    file.writer.add_vision_preproc_image_size(longest * images.flag("do_image_splitting", True))
    file.copy("mm.model.fc", "connector.modality_projection.proj", width, tower.d_model * square**2)


def _gemma3(file: Draft, tower: Tower, config: Fields, images: Fields, width: int) -> None:
    """Each square of patches is averaged, normed and projected."""
    tokens = config.size("mm_tokens_per_image", 256)
    side = math.isqrt(tokens)
    fits = side**2 == tokens and tower.side % side == 0
    config.require(fits, "mm_tokens_per_image must be a square whose side divides the patches'")
    if images.flag("do_pan_and_scan"):
        images.warn("do_pan_and_scan is left out. llama.cpp scales each picture to one square.")
    file.writer.add_clip_projector_type("gemma3")
    file.writer.add_vision_projector_scale_factor(tower.side // side)
    projector = file.within("mm.", "multi_modal_projector.mm_")
    projector.copy("soft_emb_norm", "soft_emb_norm", tower.d_model, step=add_one)
    # llama.cpp transposes it as it runs, which it cannot do to quantised blocks.
    matrix = projector.take("input_projection_weight", tower.d_model, width)
    projector.put("input_projection", matrix, f32=True)


_SMOLVLM = Projector(
    "SmolVLM",
    {**DEFAULTS, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    _smolvlm,
)
# By the model_type of the whole model.
PROJECTORS = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "gemma3": Projector("Gemma 3", DEFAULTS, _gemma3),
}
