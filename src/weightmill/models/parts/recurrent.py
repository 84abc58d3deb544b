"""Layers with a state: short convolutions and Mamba-2."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Limits, Values
from weightmill.models.reading.rows import Weight, zero_bias
from weightmill.tensors.recipes.arithmetic import negated_exp
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape

UNLIMITED = (None, [0, math.inf], [0, {"__float__": "Infinity"}])
LINEAR = "linear_attention"
# transformers' name for the kind of layer, and those in published configs.
INDEXED = (
    "indexed_attention",
    "full_attention",
    "deepseek_sparse_attention",
    "qwen_sparse_attention",
)


@dataclass(frozen=True)
class Mamba:
    inner: int  # the width of all heads
    heads: int
    groups: int
    d_state: int
    d_conv: int
    conv_bias: bool
    normed: bool = True  # after the gate


def checked(c: Config, m: Mamba, limit_key: str) -> Mamba:
    """`limit_key` is that of the bounds on its time step."""
    c.fields.require(
        m.inner % m.heads == 0 and m.heads % m.groups == 0,
        "Mamba's heads must divide its width, and be a multiple of its groups",
    )
    if m.inner % m.d_state:
        c.fields.unsupported(f"a mamba_d_state of {m.d_state} must divide the width {m.inner}.")
    if c.fields.get(limit_key) not in UNLIMITED:
        c.fields.unsupported(f"{limit_key} is not supported, but from 0 to infinity.")
    return m


def indexed_layers(c: Config, every: int) -> tuple[bool, ...]:
    """For the entry `attends`, where an indexer chooses what those layers attend to."""
    usual = [(LINEAR, INDEXED[0])[(layer + 1) % every == 0] for layer in range(c.n_layer)]
    kinds = c.fields.choices("layer_types", (LINEAR, *INDEXED), usual)
    return tuple(kind != LINEAR for kind in kinds)


def both_kinds(c: Config) -> Limits:
    """A hybrid's graph aborts on the inputs of the kind of layer that the model lacks."""
    words = "layers of one kind only (it needs both attention and recurrent layers)"
    return {words: len(set(c.attends)) < 2}


def convolution(
    module: str,
    channels: int,
    length: int,
    name: str,
    step: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Weight:
    """The kernels of a Conv1d that treats each channel alone. `step` gets them as a matrix."""
    return Weight(
        module,
        (channels, 1, length),
        name,
        step=lambda kernels: step(reshape(kernels, (channels, length))),
        f32=True,
    )


def state_fields(d_conv: int, d_state: int, groups: int, heads: int, inner: int) -> Values:
    return {
        "ssm.conv_kernel": d_conv,
        "ssm.state_size": d_state,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
    }


def mamba_fields(m: Mamba) -> Values:
    return state_fields(m.d_conv, m.d_state, m.groups, m.heads, m.inner)


def mamba(c: Config, m: Mamba) -> list[Weight]:
    """Mamba-2's mixer, to be put `within` its module."""
    channels = m.inner + 2 * m.groups * m.d_state
    as_column = partial(reshape, shape=(m.heads, 1))
    by_group = partial(reshape, shape=(m.groups, m.inner // m.groups))
    by_head = partial(Weight, shape=(m.heads,), ending="", f32=True)
    return [
        Weight("in_proj", (m.inner + channels + m.heads, c.d_model), "ssm_in"),
        convolution("conv1d", channels, m.d_conv, "ssm_conv1d"),
        Weight("conv1d.bias", (channels,), "ssm_conv1d", when=m.conv_bias, ending=".bias"),
        zero_bias("ssm_conv1d", channels, when=not m.conv_bias),
        Weight("dt_bias", (m.heads,), "ssm_dt", ending=".bias"),
        by_head("A_log", name="ssm_a", step=lambda logs: as_column(negated_exp(logs))),
        by_head("D", name="ssm_d", step=as_column),
        Weight("norm", (m.inner,), "ssm_norm", when=m.normed, step=by_group, f32=True),
        Weight("out_proj", (c.d_model, m.inner), "ssm_out"),
    ]
