"""Gemma 3n's text model: four residual streams, embeddings by layer, and shared keys and values."""

from dataclasses import replace
from functools import partial

import numpy as np

from weightmill.models import gemma4_text, llama
from weightmill.models.gguf.fields import header, rotary
from weightmill.models.parts.attention import attention, layer_types, rope, slides
from weightmill.models.parts.stack import embedding, feed_forward, head, layers, norm
from weightmill.models.reading.config import Config, activation, size
from weightmill.models.reading.family import GELU, Graph, Limits, Port, Rows, Values
from weightmill.models.reading.fields import MOST_WIDTH
from weightmill.models.reading.rows import Weight
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import reshape, take

# llama.cpp builds in these, as the published models have them.
BUILT_IN = {
    "altup_num_inputs": 4,
    "altup_active_idx": 0,
    "laurel_rank": 64,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
}
OWN_KEYS, SPARSE_LAYERS, SPARSITY = 20, 10, 0.95


def widths(c: Config) -> tuple[int, ...]:
    if isinstance(c.fields.get("intermediate_size"), list):
        return tuple(c.fields.whole_numbers("intermediate_size", most=MOST_WIDTH, count=c.n_layer))
    return (int(c.intermediate_size),) * int(c.n_layer)


def sparsity(c: Config) -> list[float]:
    """By layer, the part of the gate's outputs that is cut to 0."""
    sparse = SPARSE_LAYERS if c.n_layer > SPARSE_LAYERS else 0
    usual = [SPARSITY * (layer < sparse) for layer in range(c.n_layer)]
    found = c.fields.get("activation_sparsity_pattern", usual)
    is_sound = isinstance(found, list) and all(type(each) in (int, float) for each in found)
    if is_sound and len(found) == c.n_layer:
        return list(found)
    c.fields.refuse("activation_sparsity_pattern", f"a number for each of {c.n_layer} layers")
    return usual


def or_zeros(saved: Weights, row: Weight) -> list[Tensor]:
    """The runtimes load a sharing layer's keys and values, which transformers no longer saves."""
    name = f"{row.modules[0]}.weight"
    if saved.has(name):
        return [saved.take(name, *row.shape)]
    zeros = constant(name, np.zeros((1, row.shape[-1]), np.float32))
    return [reshape(take(zeros, [0] * (row.shape[0] if row.shape[1:] else 1)), row.shape)]


def layer(c: Config, number: int) -> Rows:
    d, streams, rank = c.d_model, c.altup_num_inputs, c.laurel_rank
    yield norm(c, "input_layernorm")
    for row in attention(c):
        is_idle = number >= c.first_shared and row.name in ("attn_k", "attn_v", "attn_k_norm")
        yield replace(row, read=or_zeros) if is_idle else row
    yield norm(c, "post_attention_layernorm", "post_attention_norm")
    yield norm(c, "pre_feedforward_layernorm", "ffn_norm")
    yield from feed_forward(c, width=c.widths[number])
    yield norm(c, "post_feedforward_layernorm")
    yield Weight("per_layer_input_gate", (c.hidden_size_per_layer_input, d))
    yield Weight("per_layer_projection", (d, c.hidden_size_per_layer_input))
    yield norm(c, "post_per_layer_input_norm")
    yield Weight("altup.correction_coefs", (streams, streams), f32=True)
    yield Weight("altup.correct_output_scale", (d,), bare=True)
    yield Weight("altup.prediction_coefs", (streams**2, streams), f32=True)
    yield Weight("altup.modality_router", (streams, d), f32=True)
    yield norm(c, "altup.router_norm")
    yield Weight("laurel.linear_left", (rank, d))
    yield Weight("laurel.linear_right", (d, rank))
    yield norm(c, "laurel.post_laurel_norm")


def projections(c: Config, module: str, name: str) -> Rows:
    """One for each stream but the first. llama.cpp has them stacked."""
    shape = (c.d_model, c.d_model)
    modules = [f"{module}.{stream}" for stream in range(c.altup_num_inputs - 1)]

    def read(saved: Weights, row: Weight) -> list[Tensor]:
        return [saved.take(f"{each}.weight", *shape) for each in modules]

    yield from (Weight(each, shape, in_file=False) for each in modules)
    yield Weight((), (len(modules), *shape), name, read=read, stacked=True)


def tensors(c: Config) -> Rows:
    rows, in_all = c.vocab_size_per_layer_input, c.n_layer * c.hidden_size_per_layer_input

    def for_every_token(table: Tensor) -> Tensor:
        """A token beyond the table has its first row, as in transformers."""
        ids = np.arange(c.vocab_size)
        return take(table, np.where(ids < rows, ids, 0))

    yield from (embedding(c), head(c))
    yield from projections(c, "altup_projections", "altup_proj")
    yield from projections(c, "altup_unembed_projections", "altup_unembd_proj")
    yield Weight("embed_tokens_per_layer", (rows, in_all), step=for_every_token)
    yield Weight("per_layer_model_projection", (in_all, c.d_model))
    yield Weight("per_layer_projection_norm", (c.hidden_size_per_layer_input,))
    yield from layers(c)
    yield norm(c, "norm")


def fields(c: Config) -> Values:
    return {
        **header(c),
        **rotary(c, c.rope),
        "rope.freq_base_swa": c.local_rope.theta,
        "attention.sliding_window": c.window,
        "attention.shared_kv_layers": c.n_layer - c.first_shared,
        "embedding_length_per_layer_input": c.hidden_size_per_layer_input,
        "altup.active_idx": c.altup_active_idx,
        "altup.num_inputs": c.altup_num_inputs,
    }


def unscaled(c: Config) -> Limits:
    return {
        "rotary scaling": {c.rope.scaling, c.local_rope.scaling} != {"none"},
        "layers of one type only": len(set(c.slides[: c.first_shared])) < 2,
    }


def limits(c: Config) -> Limits:
    numbers = range(c.n_layer)
    return {
        **unscaled(c),
        **{f"another {key} than {v:g}": getattr(c, key) != v for key, v in BUILT_IN.items()},
        "layers of several widths": len(set(c.widths)) > 1,
        "full attention in other layers than every fifth": (
            c.slides != tuple(number % 5 != 4 for number in numbers)
        ),
        f"shared keys and values, but in all layers after the first {OWN_KEYS}": (
            c.first_shared != min(OWN_KEYS, c.n_layer)
        ),
        f"another activation_sparsity_pattern than {SPARSITY} in the first {SPARSE_LAYERS}": (
            c.sparsity != [SPARSITY * (number < SPARSE_LAYERS) for number in numbers]
        ),
    }


def mlx_config(c: Config) -> Values:
    return {
        "layer_types": layer_types(c.slides),
        "activation_sparsity_pattern": c.sparsity,
        "rope_theta": c.rope.theta,
        "rope_local_base_freq": c.local_rope.theta,
    }


FAMILY = llama.BASE.but(
    "Gemma 3n",
    defaults={
        **BUILT_IN,
        "vocab_size": 262400,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_hidden_layers": 35,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "vocab_size_per_layer_input": 262144,
        "num_kv_shared_layers": 15,
    },
    config={
        "activation": activation("hidden_activation"),
        "widths": widths,
        "d_ff": lambda c: c.widths[0],
        "qk_norm": True,
        "rope": rope(layer_type="full_attention"),
        "local_rope": rope(layer_type="sliding_attention", theta="rope_local_base_freq"),
        "slides": partial(slides, usual=lambda layer: layer % 5 != 4),
        "window": size("sliding_window"),
        "first_shared": gemma4_text.first_shared,
        "sparsity": sparsity,
    },
    fixed={"attention_bias": False, "altup_correct_scale": True},
    harmless=("altup_coef_clip|altup_lr_multiplier|query_pre_attn_scalar",),
    tensors=tensors,
    layer=layer,
    gguf=Graph("gemma3n", fields, activations=("gelu_tanh",), limits=limits),
    mlx=Port(
        head="never",
        outer="",
        prefix="model.language_model.",
        model_type="gemma3n",
        needs_nesting=True,
        activations=GELU,
        limits=unscaled,
        rope_keys="own",
        config=mlx_config,
        needs={"altup_coef_clip": 120.0, "altup_correct_scale": True},
    ),
)
