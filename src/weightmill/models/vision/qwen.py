"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5 with their mixtures."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from weightmill.models.gguf.draft import Draft
from weightmill.models.vision.tower import (
    CHANNELS,
    CLIP_PIXELS,
    Projector,
    Source,
    Tower,
    add_tower,
    built_in,
    built_in_rope,
)
from weightmill.tensors.recipes.views import reshape, split, take_cols

_FRAMES = _MERGE = 2
_MOST_TOKENS = 4096  # llama.cpp's own limit for a picture, which bounds its memory
_HARMLESS = ("spatial_patch_size", "tokens_per_second", "tie_word_embeddings")


def _start(file: Draft, source: Source, kind: str, image_size: int) -> Tower:
    vision, images, writer = source.vision, source.images, file.writer
    tower = add_tower(file, vision, image_size, 1e-6)
    built_in(vision, spatial_merge_size=_MERGE, temporal_patch_size=_FRAMES)
    built_in_rope(vision, 10_000)
    vision.require(
        vision.size("out_hidden_size") == source.width,
        "out_hidden_size must be the text model's hidden_size",
    )
    writer.add_clip_projector_type(kind)
    writer.add_vision_spatial_merge_size(_MERGE)
    size, limit = images.section("size"), _MOST_TOKENS * (_MERGE * tower.patch) ** 2
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        for fields, name in ((images, key), (size, edge), (size, key)):
            if fields.given(name):
                writer.add_uint32(
                    f"clip.vision.image_{key}", min(fields.size(name, most=1 << 40), limit)
                )
                break
    # A picture is taken twice, as two frames of a video. llama.cpp has a kernel for each.
    d, patch = tower.d_model, tower.patch
    kernels = file.take("patch_embed.proj.weight", d, CHANNELS, _FRAMES, patch, patch)
    columns = np.arange(kernels.size // d).reshape(CHANNELS, _FRAMES, -1)
    for frame, ending in enumerate((".weight", ".weight.1")):
        kernel = take_cols(reshape(kernels, (d, columns.size)), columns[:, frame].reshape(-1))
        file.put(
            "v.patch_embd", reshape(kernel, (d, CHANNELS, patch, patch)), ending=ending, f32=True
        )
    return tower


def _qwen2_5(file: Draft, source: Source) -> None:
    tower, vision = _start(file, source, "qwen2.5vl_merger", 560), source.vision
    built_in(vision, window_size=112)
    listed = vision.whole_numbers("fullatt_block_indexes", most=1 << 16)
    full = [number for number in range(tower.n_layer) if number in listed]
    every = min(full, default=tower.n_layer) + 1
    if full != list(range(every - 1, tower.n_layer, every)):
        file.refuse("these fullatt_block_indexes (it has full attention in every n-th layer)")
    file.writer.add_vision_n_wa_pattern(every if every > 1 else 0)  # 0 for no windows at all
    d, d_ff, (up, down) = tower.d_model, tower.d_ff, tower.up_and_down
    for number in range(tower.n_layer):
        layer = file.within(f"v.blk.{number}.", f"blocks.{number}.")
        layer.copy("ln1", "norm1", d)
        for ending, shape in ((".weight", (3 * d, d)), (".bias", (3 * d,))):
            parts = split(layer.take(f"attn.qkv{ending}", *shape), d, d, d)
            for role, part in zip("qkv", parts, strict=True):
                layer.put(f"attn_{role}", part, ending=ending)
        layer.copy("attn_out", "attn.proj", d, d, bias=True)
        layer.copy("ln2", "norm2", d)
        layer.copy("ffn_gate", "mlp.gate_proj", d_ff, d, bias=True)
        layer.copy(up, "mlp.up_proj", d_ff, d, bias=True)
        layer.copy(down, "mlp.down_proj", d, d_ff, bias=True)
    joined = d * _MERGE**2
    file.copy("v.post_ln", "merger.ln_q", d)
    file.copy("mm.0", "merger.mlp.0", joined, joined, bias=True)
    file.copy("mm.2", "merger.mlp.2", source.width, joined, bias=True)


def _qwen3(file: Draft, source: Source, *, has_deepstack: bool) -> None:
    """Deepstack: some layers' results are merged too, and added in the text model's first ones."""
    vision = source.vision
    side = math.isqrt(positions := vision.size("num_position_embeddings"))
    vision.require(side**2 == positions, "num_position_embeddings must be a square")
    tower = _start(file, source, "qwen3vl_merger", side * vision.size("patch_size", most=1 << 12))
    d, d_ff, joined = tower.d_model, tower.d_ff, tower.d_model * _MERGE**2
    key = "deepstack_visual_indexes"
    deep = vision.whole_numbers(key, most=tower.n_layer - 1) if has_deepstack else ()
    if list(deep) != sorted(set(deep)):
        file.refuse(f"{key} that do not rise")
    file.writer.add_vision_is_deepstack_layers([n in deep for n in range(tower.n_layer)])
    file.put("v.patch_embd", file.take("patch_embed.proj.bias", d), ending=".bias")
    file.copy("v.position_embd", "pos_embed", positions, d, f32=True)
    for number in range(tower.n_layer):
        layer = file.within(f"v.blk.{number}.", f"blocks.{number}.")
        layer.copy("ln1", "norm1", d, bias=True)
        layer.copy("attn_qkv", "attn.qkv", 3 * d, d, bias=True)
        layer.copy("attn_out", "attn.proj", d, d, bias=True)
        layer.copy("ln2", "norm2", d, bias=True)
        layer.copy("ffn_up", "mlp.linear_fc1", d_ff, d, bias=True)
        layer.copy("ffn_down", "mlp.linear_fc2", d, d_ff, bias=True)
    for place, number in enumerate(deep):
        merger = file.within(f"v.deepstack.{number}.", f"deepstack_merger_list.{place}.")
        merger.copy("norm", "norm", joined, bias=True)
        merger.copy("fc1", "linear_fc1", joined, joined, bias=True)
        merger.copy("fc2", "linear_fc2", source.width, joined, bias=True)
    file.copy("v.post_ln", "merger.norm", d, bias=True)
    file.copy("mm.0", "merger.linear_fc1", joined, joined, bias=True)
    file.copy("mm.2", "merger.linear_fc2", source.width, joined, bias=True)


QWEN2_5 = Projector(
    "Qwen2.5-VL",
    _qwen2_5,
    ("visual",),
    {
        **{"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16},
        **{"patch_size": 14, "hidden_act": "silu", "out_hidden_size": 3584},
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    width=8192,
    images=CLIP_PIXELS,
    harmless=_HARMLESS,
    prefixes=("visual.",),
)
QWEN3 = Projector(
    "Qwen3-VL",
    partial(_qwen3, has_deepstack=True),
    ("visual",),
    {
        **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
        **{"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "out_hidden_size": 3584},
        **{"num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]},
    },
    width=4096,
    harmless=_HARMLESS,
    prefixes=("visual.",),
)
QWEN3_5 = replace(QWEN3, title="Qwen3.5", place=partial(_qwen3, has_deepstack=False))
