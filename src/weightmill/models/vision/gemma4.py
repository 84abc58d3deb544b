"""Gemma 4's towers for pictures and sound, and the unified model's, which have no layers."""

from functools import partial

from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.fields import MOST_LAYERS, Fields
from weightmill.models.vision.tower import (
    CHANNELS,
    Projector,
    Source,
    Tower,
    add_sizes,
    add_tower,
    built_in,
    built_in_rope,
)
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.towers import bound, softplus
from weightmill.tensors.recipes.views import permutation, reshape, take, take_cols

_IMAGE_SIZE = 224  # llama.cpp needs the field, and does not use it
_PIXELS = {"do_normalize": False}
_BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")
_FRAME = 640  # samples of sound in one token of the unified model
_SOUND = {
    **{"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8},
    **{"subsampling_conv_channels": [128, 32], "output_proj_dims": 1536},
    "use_clipped_linears": True,
}
_BUILT_IN_SOUND = {
    **{"hidden_act": "silu", "conv_kernel_size": 5, "residual_weight": 0.5, "rms_norm_eps": 1e-6},
    **{"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0},
    "attention_logit_cap": 50,
}
_BUILT_IN_SPECTRUM = {
    **{"sampling_rate": 16_000, "frame_length_ms": 20, "hop_length_ms": 10, "mel_floor": 0.001},
    **{"min_frequency": 0, "max_frequency": 8000, "preemphasis": 0, "fft_overdrive": False},
    **{"input_scale_factor": 1, "per_bin_mean": None, "per_bin_stddev": None},
}


def _linear(layer: Draft, name: str, module: str, *shape: int, is_clipped: bool) -> None:
    layer.copy(name, f"{module}.linear", *shape)
    for ending in _BOUNDS if is_clipped else ():
        layer.put(name, bound(layer.take(module + ending)), ending=ending)


def _gemma4(file: Draft, source: Source) -> None:
    vision, writer = source.vision, file.writer
    tower = add_tower(file, vision, _IMAGE_SIZE, vision.number("rms_norm_eps"))
    d, d_ff, patch, size = tower.d_model, tower.d_ff, tower.patch, tower.d_model // tower.n_head
    built_in(vision, head_dim=size)
    built_in_rope(vision, 100)
    kv_heads = vision.size("num_key_value_heads")
    writer.add_uint32("clip.vision.attention.head_count_kv", kv_heads)
    writer.add_clip_vision_projector_type("gemma4v")
    writer.add_vision_projector_scale_factor(vision.size("pooling_kernel_size"))

    ends = file.within("v.", "vision_tower.patch_embedder.")
    kernel = ends.take("input_proj.weight", d, CHANNELS * patch**2)
    kernel = take_cols(kernel, permutation((patch**2, CHANNELS), (1, 0)))
    ends.put("patch_embd", reshape(kernel, (d, CHANNELS, patch, patch)), f32=True)
    table = ends.take("position_embedding_table", 2, vision.size("position_embedding_size"), d)
    ends.put("position_embd", table, f32=True)
    linear = partial(_linear, is_clipped=vision.flag("use_clipped_linears"))
    for number in range(tower.n_layer):
        layer = file.within(f"v.blk.{number}.", f"vision_tower.encoder.layers.{number}.")
        layer.copy("ln1", "input_layernorm", d)
        for role, rows in (("q", d), ("k", kv_heads * size), ("v", kv_heads * size)):
            linear(layer, f"attn_{role}", f"self_attn.{role}_proj", rows, d)
        layer.copy("attn_q_norm", "self_attn.q_norm", size)
        layer.copy("attn_k_norm", "self_attn.k_norm", size)
        linear(layer, "attn_out", "self_attn.o_proj", d, d)
        layer.copy("attn_post_norm", "post_attention_layernorm", d)
        layer.copy("ln2", "pre_feedforward_layernorm", d)
        linear(layer, "ffn_gate", "mlp.gate_proj", d_ff, d)
        linear(layer, "ffn_up", "mlp.up_proj", d_ff, d)
        linear(layer, "ffn_down", "mlp.down_proj", d, d_ff)
        layer.copy("ffn_post_norm", "post_feedforward_layernorm", d)
    for name in ("std_bias", "std_scale") if vision.flag("standardize") else ():
        file.put(f"v.{name}", file.take(f"vision_tower.{name}", d), ending="")
    file.copy("mm.input_projection", "embed_vision.embedding_projection", source.width, d)
    if source.config.given("audio_config"):
        _conformer(file, source)


def _conformer(file: Draft, source: Source) -> None:
    given = source.config.section("audio_config")
    audio = Fields(given.values, given.where, given.problems, _SOUND)
    built_in(audio, **_BUILT_IN_SOUND)
    built_in(source.processor.section("feature_extractor"), **_BUILT_IN_SPECTRUM)
    d, heads = audio.size("hidden_size"), audio.size("num_attention_heads")
    layers = audio.size("num_hidden_layers", most=MOST_LAYERS)
    bins, channels = audio.whole_numbers("subsampling_conv_channels", most=1 << 16, count=2)
    _add_sound(file, source, "gemma4a", Tower(layers, d, heads, 4 * d, patch=1), bins)

    start = file.within("a.", "audio_tower.subsample_conv_projection.")
    for number, shape in enumerate(((bins, 1), (channels, bins))):
        start.copy(f"conv1d.{number}", f"layer{number}.conv", *shape, 3, 3, f32=True)
        start.copy(f"conv1d.{number}.norm", f"layer{number}.norm", shape[0])
    start.copy("input_projection", "input_proj_linear", d, bins // 4 * channels)
    linear = partial(_linear, is_clipped=audio.flag("use_clipped_linears"))
    for number in range(layers):
        layer = file.within(f"a.blk.{number}.", f"audio_tower.layers.{number}.")
        for end, block in (("", "feed_forward1"), ("_1", "feed_forward2")):
            layer.copy(f"ffn_norm{end}", f"{block}.pre_layer_norm", d)
            linear(layer, f"ffn_up{end}", f"{block}.ffw_layer_1", 4 * d, d)
            linear(layer, f"ffn_down{end}", f"{block}.ffw_layer_2", d, 4 * d)
            layer.copy(f"ffn_post_norm{end}", f"{block}.post_layer_norm", d)
        layer.copy("attn_pre_norm", "norm_pre_attn", d)
        for role, module in (("q", "q_proj"), ("k", "k_proj"), ("v", "v_proj"), ("out", "post")):
            linear(layer, f"attn_{role}", f"self_attn.{module}", d, d)
        layer.copy("attn_k_rel", "self_attn.relative_k_proj", d, d)
        layer.put("per_dim_scale", softplus(layer.take("self_attn.per_dim_scale", d // heads)))
        layer.copy("attn_post_norm", "norm_post_attn", d)
        layer.copy("conv_norm", "lconv1d.pre_layer_norm", d)
        linear(layer, "conv_pw1", "lconv1d.linear_start", 2 * d, d)
        kernels = layer.take("lconv1d.depthwise_conv1d.weight", d, 1, 5)
        layer.put("conv_dw", reshape(kernels, (d, 5)), f32=True)
        layer.copy("norm_conv", "lconv1d.conv_norm", d)
        linear(layer, "conv_pw2", "lconv1d.linear_end", d, d)
        layer.copy("ln2", "norm_out", d)
    out = audio.size("output_proj_dims")
    file.copy("a.pre_encode.out", "audio_tower.output_proj", out, d, bias=True)
    file.copy("mm.a.input_projection", "embed_audio.embedding_projection", source.width, out)


def _add_sound(file: Draft, source: Source, kind: str, tower: Tower, bins: int) -> None:
    writer = file.writer
    writer.add_clip_has_audio_encoder(True)
    writer.add_clip_audio_projector_type(kind)
    writer.add_audio_projection_dim(source.width)
    writer.add_audio_embedding_length(tower.d_model)
    writer.add_audio_feed_forward_length(tower.d_ff)
    writer.add_audio_block_count(tower.n_layer)
    writer.add_audio_head_count(tower.n_head)
    writer.add_audio_attention_layernorm_eps(1e-6)
    writer.add_audio_num_mel_bins(bins)


def _unified(file: Draft, source: Source) -> None:
    vision, width = source.vision, source.width
    d, patch = vision.size("mm_embed_dim"), vision.size("patch_size", most=256)
    pooled = vision.size("pooling_kernel_size", most=16)
    positions, pixels = vision.size("mm_posemb_size"), (patch * pooled) ** 2
    add_sizes(file, Tower(0, d, 0, 0, patch), _IMAGE_SIZE, vision.number("rms_norm_eps"))
    file.writer.add_clip_vision_projector_type("gemma4uv")
    file.writer.add_vision_projector_scale_factor(pooled)

    def saved(name: str, *shape: int) -> Tensor:
        return file.take((f"vision_embedder.{name}", f"embed_vision.{name}"), *shape)

    by_channel = permutation((pixels, CHANNELS), (1, 0))
    matrix = saved("patch_dense.weight", d, len(by_channel))
    file.put("v.patch_embd", take_cols(matrix, by_channel))
    file.put("v.patch_embd", saved("patch_dense.bias", d), ending=".bias")
    for end in (".weight", ".bias"):
        first = take(saved(f"patch_ln1{end}", len(by_channel)), by_channel)
        file.put("v.patch_norm.1", first, ending=end)
        file.put("v.patch_norm.2", saved(f"patch_ln2{end}", d), ending=end)
        file.put("v.patch_norm.3", saved(f"pos_norm{end}", d), ending=end)
    table = reshape(saved("pos_embedding", positions, 2, d), (2 * positions, d))
    by_axis = take(table, permutation((positions, 2), (1, 0)))
    file.put("v.position_embd", reshape(by_axis, (2, positions, d)), f32=True)
    modules = tuple(f"embed_vision.{n}embedding_projection" for n in ("", "multimodal_embedder."))
    file.copy("mm.input_projection", modules, width, d)
    if source.config.given("audio_config"):
        built_in(source.config.section("audio_config"), audio_embed_dim=_FRAME, rms_norm_eps=1e-6)
        _add_sound(file, source, "gemma4ua", Tower(0, _FRAME, 0, 0, patch=1), _FRAME)
        file.copy("mm.a.input_projection", "embed_audio.embedding_projection", width, _FRAME)


GEMMA4 = Projector(
    "Gemma 4",
    _gemma4,
    ("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
    {
        **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16},
        **{"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64},
        **{"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "patch_size": 16},
        **{"pooling_kernel_size": 3, "position_embedding_size": 10_240},
    },
    width=2304,
    images=_PIXELS,
    harmless=("max_position_embeddings", "default_output_length", "global_head_dim"),
    newer=True,  # Build 9222 norms a picture's vectors after the projection, and not before.
)
UNIFIED = Projector(
    "Gemma 4 unified",
    _unified,
    ("vision_embedder", "embed_vision", "embed_audio"),
    {
        **{"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840},
        **{"mm_posemb_size": 1120, "rms_norm_eps": 1e-6},
    },
    width=2304,
    images=_PIXELS,
    harmless=("output_proj_dims", "model_patch_size", "num_soft_tokens"),
    newer=True,
)
