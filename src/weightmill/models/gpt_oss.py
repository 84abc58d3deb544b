"""gpt-oss: attention sinks, alternating windows, and experts with biases, usually in MXFP4."""

from dataclasses import replace
from functools import partial

from weightmill.errors import WrongTarget, warn
from weightmill.models import llama
from weightmill.models.gguf.fields import experts, header, period, rotary
from weightmill.models.parts.attention import ORIGINAL, attention, attention_biases, windows
from weightmill.models.parts.experts import read_experts, routed, router
from weightmill.models.parts.stack import head_first, norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits, Port, Rows, Values
from weightmill.models.reading.rows import Weight, zero_bias
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.mxfp4 import BLOCK_VALUES, CODE_BYTES, repack
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape, take, take_cols, transpose, unstack

# For each matrix, the saved one and its turn there: the outputs of gate and up alternate.
TURNS = (("gate_up_proj", 0, 2), ("gate_up_proj", 1, 2), ("down_proj", 0, 1))


def read_stack(stack: str, first: int, every: int, saved: Weights, row: Weight) -> list[Tensor]:
    """Floats are saved (in, out), and MXFP4 (out, in)."""
    name, (count, rows) = (
        f"{row.modules[0].partition('.experts.')[0]}.experts.{stack}",
        row.shape[:2],
    )
    outputs, own = rows * every, range(first, rows * every, every)
    if row.ending == ".bias":
        biases = saved.take(f"{name}_bias", count, outputs)
        return [take_cols(biases, own)]
    if not saved.has(f"{name}_blocks"):
        whole = saved.take(name, count, row.shape[2], outputs)
        return [transpose(take_cols(m, own)) for m in unstack(whole)]
    blocks, rest = divmod(row.shape[2], BLOCK_VALUES)
    if rest:
        raise WrongTarget(f"{name} has rows of {row.shape[2]}, and MXFP4 blocks {BLOCK_VALUES}.")
    codes = saved.take(f"{name}_blocks", count, outputs, blocks, CODE_BYTES, dtype="U8")
    scales = saved.take(f"{name}_scales", count, outputs, blocks, dtype="U8")
    codes = reshape(codes, (count, outputs, blocks * CODE_BYTES))
    pairs = zip(unstack(codes), unstack(scales), strict=True)
    return [repack(take(c, own), take(s, own)) for c, s in pairs]


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from attention(c)
    yield zero_bias("attn_output", c.d_model, when=not c.biases)
    yield Weight("self_attn.sinks", (c.n_head,), bare=True)
    yield norm(c, "post_attention_layernorm")
    yield router(c, "mlp.router", bias=True)
    for row, turn in zip(routed(c, "mlp"), TURNS, strict=True):
        read, bias = partial(read_stack, *turn), f"{row.modules[0]}.bias"
        yield replace(row, read=read)
        yield Weight(bias, row.shape[:2], row.name, read=read, ending=".bias", f32=True)


def fields(c: Config) -> Values:
    if not c.rope.truncate:  # as in every published gpt-oss
        warn(
            "The source's YaRN has truncate=false, and llama.cpp build 9222 rounds the ends of "
            "YaRN's ramp in every gpt-oss file. Its logits drift from transformers' on long texts."
        )
    every = period(c.sliding_windows) if c.sliding_windows else 2
    return {
        **header(c),
        **rotary(c),
        "rope.scaling.yarn_truncate": None if c.rope.truncate else False,
        **experts(c),
        # llama.cpp aborts without a window, so a model with none gets one that spans the context.
        "attention.sliding_window": max(c.sliding_windows, default=max(c.max_seq_len, c.longest)),
        "attention.sliding_window_pattern": None if every == 2 else every,
    }


def limits(c: Config) -> Limits:
    words = "these layer_types (it has the window in all layers but every n-th)"
    return {words: period(c.sliding_windows) is None}


FAMILY = llama.BASE.but(
    "gpt-oss",
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "head_dim": 64,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "rope_theta": 150000.0,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096, "truncate": False},
    },
    config={
        "experts": lambda c: read_experts(c, c.d_ff),
        "biases": attention_biases,
        "sliding_windows": lambda c: windows(c, lambda layer: layer % 2 == 0),
    },
    fixed={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},  # built into the runtimes
    harmless=("experts_per_token", "initial_context_length"),
    tensors=head_first,
    layer=layer,
    gguf=Graph(
        "gpt-oss",
        fields,
        rope=lambda c: replace(c.rope, truncate=True),
        biases=True,
        head="always",
        windows="any",
        limits=limits,
    ),
    mlx=Port(
        head="always",
        experts="experts",
        eight_bits=r"router$",
        biases=(True,),
        has_windows=True,
        is_published_untruncated=True,
        limits=lambda c: {**limits(c), "a window in every layer": all(c.sliding_windows or [0])},
        assumes={"rope_theta": 150000},
    ),
)
