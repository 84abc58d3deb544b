"""gpt-oss: attention sinks, alternating windows, and experts with biases, usually in MXFP4."""

from dataclasses import replace

from weightmill.errors import warn
from weightmill.models import llama, mixtral
from weightmill.models.decoder.model import DecoderConfig, Experts
from weightmill.models.gguf.blocks import add_header, place_attention, place_zero_bias
from weightmill.models.gguf.config import period
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.rope import add_rope
from weightmill.models.gguf.routing import add_experts
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields
from weightmill.tensors.recipes.mxfp4 import BLOCK_VALUES, CODE_BYTES, repack
from weightmill.tensors.recipes.views import reshape, take, take_cols, transpose, unstack

SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # built into llama.cpp
YARN = {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
DEFAULTS = {
    **llama.DEFAULTS,
    **SWIGLU,
    **{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64},
    **{"num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8},
    **{"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128},
    **{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "attention_bias": True},
    **{"rope_theta": 150000.0, "rope_parameters": {"rope_type": "yarn", **YARN}},
}


def read_config(fields: Fields) -> DecoderConfig:
    config, window = llama.read_base(fields), llama.sliding_window(fields)
    for key, value in SWIGLU.items():
        if (found := fields.number(key)) != value:
            fields.unsupported(f"{key} is {found:g}, and llama.cpp always uses {value:g}.")
    alternating = [layer % 2 == 0 for layer in range(config.n_layer)]
    return replace(
        config,
        experts=mixtral.read_experts(fields, config),
        biases=llama.attention_biases(fields),
        sliding_windows=tuple(window * each for each in llama.sliding_layers(fields, alternating)),
    )


def place(config: DecoderConfig, file: Draft) -> None:
    d, rope, experts = config.d_model, config.rope, config.experts
    assert rope and experts
    every = period(config.sliding_windows)
    if every is None:
        file.refuse("these layer_types (it has the window in all layers but every n-th)")
    add_header(file, config)
    add_rope(file, replace(rope, truncate=True), config.head_dim)
    if not rope.truncate:  # as in every published gpt-oss
        file.writer.add_bool(f"{file.writer.arch}.rope.scaling.yarn_truncate", False)
        warn(
            "The source's YaRN has truncate=false, and llama.cpp build 9222 rounds the ends of "
            "YaRN's ramp in every gpt-oss file. Its logits drift from transformers' on long texts."
        )
    add_experts(file, experts)
    # llama.cpp aborts without a window, so a model with none gets one that spans the context.
    longest = max(config.max_seq_len, file.context_length or 0)
    file.writer.add_sliding_window(max(config.sliding_windows, default=longest))
    if config.sliding_windows and every != 2:
        file.writer.add_sliding_window_pattern(every)

    file.ends("embed_tokens", "lm_head", config.vocab_size, d, tied=config.tied, always=True)
    for number in range(config.n_layer):
        layer = file.within(f"blk.{number}.", f"layers.{number}.")
        layer.copy("attn_norm", "input_layernorm", d)
        place_attention(layer, config)
        if not config.biases:
            place_zero_bias(layer, "attn_output", d)
        layer.put("attn_sinks", layer.take("self_attn.sinks", config.n_head))
        layer.copy("post_attention_norm", "post_attention_layernorm", d)
        layer.copy("ffn_gate_inp", "mlp.router", experts.count, d, bias=True, f32=True)
        block = layer.within("ffn_", "mlp.experts.")
        _place_experts(block, experts, "gate_up_proj", ("gate", "up"), experts.d_expert, d)
        _place_experts(block, experts, "down_proj", ("down",), d, experts.d_expert)
    file.copy("output_norm", "norm", d)


def _place_experts(
    block: Draft, experts: Experts, saved: str, names: tuple[str, ...], rows: int, cols: int
) -> None:
    """The outputs of the matrices in `names` alternate in the saved one."""
    count, outputs, blocks = experts.count, rows * len(names), cols // BLOCK_VALUES
    is_packed = block.saved.has(f"{block.saved_prefix}{saved}_blocks")
    if is_packed and cols % BLOCK_VALUES:
        block.refuse(f"MXFP4 rows of {cols} values (its blocks have {BLOCK_VALUES})")
    for first, name in enumerate(names):
        own = range(first, outputs, len(names))
        if is_packed:
            codes = block.take(f"{saved}_blocks", count, outputs, blocks, CODE_BYTES, dtype="U8")
            scales = block.take(f"{saved}_scales", count, outputs, blocks, dtype="U8")
            codes = reshape(codes, (count, outputs, blocks * CODE_BYTES))
            pairs = zip(unstack(codes), unstack(scales), strict=True)
            parts = [repack(take(c, own), take(s, own)) for c, s in pairs]
            block.put(f"{name}_exps", *parts, shape=(count, rows, cols), packed="mxfp4")
        else:
            matrices = unstack(block.take(saved, count, cols, outputs))
            block.stack(f"{name}_exps", [transpose(take_cols(each, own)) for each in matrices])
        biases = take_cols(block.take(f"{saved}_bias", count, outputs), own)
        block.put(f"{name}_exps", biases, ending=".bias", f32=True)


FAMILY = Family(
    "gpt-oss",
    read_config,
    DEFAULTS,
    architecture="gpt-oss",
    place=place,
    harmless=("experts_per_token", "initial_context_length"),
)
