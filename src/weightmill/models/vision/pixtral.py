"""Pixtral, the vision tower of Mistral 3, and its projector."""

from functools import partial

from weightmill.errors import WeightmillError
from weightmill.models.gguf.draft import Draft
from weightmill.models.vision.tower import (
    CHANNELS,
    CLIP_PIXELS,
    Projector,
    Source,
    add_tower,
    built_in,
    built_in_rope,
)
from weightmill.tensors.recipes.views import permutation, reshape, slice_rows, take


def _mistral3(file: Draft, source: Source) -> None:
    config, vision, width = source.config, source.vision, source.width
    tower = add_tower(file, vision, vision.size("image_size"), 1e-5)
    built_in_rope(vision, 10_000)
    built_in(config, projector_hidden_act="gelu", vision_feature_layer=-1)
    merge, bias = config.size("spatial_merge_size", 2), config.flag("multimodal_projector_bias")
    d, d_ff, heads = tower.d_model, tower.d_ff, tower.n_head
    vision.require(d % (4 * heads) == 0, "the size of a head must be a multiple of 4")
    vision.problems.raise_if_any()
    file.writer.add_clip_projector_type("pixtral")
    file.writer.add_vision_spatial_merge_size(merge)

    file.copy("v.patch_embd", "patch_conv", d, CHANNELS, tower.patch, tower.patch, f32=True)
    file.copy("v.pre_ln", "ln_pre", d)
    adjacent_pairs = partial(take, order=permutation((heads, 2, d // heads // 2), (0, 2, 1)))
    for number in range(tower.n_layer):
        layer = file.within(f"v.blk.{number}.", f"transformer.layers.{number}.")
        layer.copy("ln1", "attention_norm", d)
        layer.copy("attn_q", "attention.q_proj", d, d, step=adjacent_pairs)
        layer.copy("attn_k", "attention.k_proj", d, d, step=adjacent_pairs)
        layer.copy("attn_v", "attention.v_proj", d, d)
        layer.copy("attn_out", "attention.o_proj", d, d)
        layer.copy("ln2", "ffn_norm", d)
        layer.copy("ffn_gate", "feed_forward.gate_proj", d_ff, d)
        layer.copy("ffn_up", "feed_forward.up_proj", d_ff, d)
        layer.copy("ffn_down", "feed_forward.down_proj", d, d_ff)
    projector = file.within("mm.", "multi_modal_projector.")
    projector.copy("input_norm", "norm", d)
    projector.copy("patch_merger", "patch_merger.merging_layer", d, d * merge**2)
    projector.copy("1", "linear_1", width, d, bias=bias)
    projector.copy("2", "linear_2", width, width, bias=bias)

    # llama.cpp ends each row of a picture with this token's vector, which the projector holds.
    embedding, vocabulary = source.embedding()
    name = source.processor.get("image_break_token", "[IMG_BREAK]")
    if name not in vocabulary.tokens:
        raise WeightmillError(
            f"The tokenizer has no {name!r:.40}, which ends each row of a picture. Copy the "
            "tokenizer's files from the base model."
        )
    row = slice_rows(embedding, number := vocabulary.tokens.index(name), number + 1)
    file.put("v.token_embd.img_break", reshape(row, (width,)), ending="")


MISTRAL3 = Projector(
    "Mistral 3",
    _mistral3,
    ("vision_tower", "multi_modal_projector"),
    {
        **{"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24},
        **{"num_attention_heads": 16, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu"},
    },
    width=4096,
    images=CLIP_PIXELS,
    harmless=("head_dim", "vocab_size", "tie_word_embeddings"),
    prefixes=("vision_tower.",),
)
