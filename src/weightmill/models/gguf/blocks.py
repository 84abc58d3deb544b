"""The parts that mixtures and hybrids share, from transformers' usual names into the file."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import adjacent_pair_order
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import reshape, take

MOST_BLOCKS = 512  # llama.cpp's limit
GATED = ("gate_proj", "up_proj", "down_proj")


def add_header(
    file: Draft,
    config: DecoderConfig,
    *,
    attends: Sequence[bool] = (),
    mtp_layers: int = 0,
    value_length: int = 0,
) -> None:
    """The sizes of a model with SiLU and RMS norms. `attends` is false for a recurrent layer."""
    if config.activation != "silu":
        file.refuse(f"the activation {config.activation} (it always uses silu)")
    if config.n_layer + mtp_layers > MOST_BLOCKS:
        file.refuse(f"over {MOST_BLOCKS} layers")
    writer, kv_heads = file.writer, config.n_kv_head
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.n_layer + mtp_layers)
    if mtp_layers:
        writer.add_nextn_predict_layers(mtp_layers)
    file.add_context(config.max_seq_len, config.rope)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(kv_heads if all(attends) else [kv_heads * each for each in attends])
    writer.add_key_length(config.head_dim)
    writer.add_value_length(value_length or config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def require_both_kinds(file: Draft, attends: Sequence[bool]) -> None:
    """A hybrid's graph aborts on the inputs of the kind of layer that the model lacks."""
    if all(attends) or not any(attends):
        file.refuse("layers of one kind only (it needs both attention and recurrent layers)")


def place_attention(
    layer: Draft,
    config: DecoderConfig,
    *,
    output: str = "o_proj",
    adjacent_pairs: bool = False,
    gated: bool = False,
) -> None:
    """self_attn's four matrices, with `config.biases`. A gated query is twice as wide."""
    d, size = config.d_model, config.head_dim
    heads = {"q": config.n_head * (1 + gated), "k": config.n_kv_head, "v": config.n_kv_head}
    for letter, count in heads.items():
        rotates = adjacent_pairs and letter != "v"
        order = adjacent_pair_order(count, size) if rotates else np.arange(count * size)
        layer.copy(
            f"attn_{letter}",
            f"self_attn.{letter}_proj",
            count * size,
            d,
            bias=f"attn.w{letter}" in config.biases,
            step=partial(take, order=order),
        )
    bias = "attn.wo" in config.biases
    layer.copy("attn_output", f"self_attn.{output}", d, config.n_head * size, bias=bias)


def place_feed_forward(
    layer: Draft,
    block: str,
    width: int,
    d: int,
    *,
    ending: str = "",
    names: Collection[str] = GATED,
) -> None:
    """A gated layer. `ending` is "_shexp" for a shared expert."""
    gate, up, down = names
    layer.copy(f"ffn_gate{ending}", f"{block}.{gate}", width, d)
    layer.copy(f"ffn_up{ending}", f"{block}.{up}", width, d)
    layer.copy(f"ffn_down{ending}", f"{block}.{down}", d, width)


def place_convolution(
    layer: Draft,
    name: str,
    module: str,
    channels: int,
    length: int,
    step: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> None:
    """The kernels of a Conv1d that treats each channel alone."""
    if length < 2:
        layer.refuse("a convolution over one token")
    kernels = layer.take(f"{module}.weight", channels, 1, length)
    layer.put(name, step(reshape(kernels, (channels, length))), f32=True)


def place_zero_bias(layer: Draft, name: str, size: int) -> None:
    """For a graph that always adds a bias which the model lacks."""
    layer.put(name, constant(f"{name}.bias", np.zeros(size, np.float32)), ending=".bias")
