"""Apertus: norms on the heads, and no gate. Its activation, xIELU, has weights of its own."""

import math
from collections.abc import Iterator

from weightmill.errors import WeightmillError
from weightmill.models import llama
from weightmill.models.decoder.model import Rope
from weightmill.models.gguf.fields import decoder
from weightmill.models.parts.attention import attention, rope
from weightmill.models.parts.stack import norm
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Port, Rows, Values
from weightmill.models.reading.rows import Weight
from weightmill.sources.hub.headers import small_values
from weightmill.tensors.recipes.tensor import Tensor

XIELU = {"alpha_n": (1,), "alpha_p": (1,), "beta": (), "eps": ()}


def scaled_unless_told(c: Config) -> Rope:
    found = rope()(c)
    if c.fields.given("rope_parameters") or c.fields.given("rope_scaling"):
        return found
    return Rope(12e6, "llama3", factor=8.0, original_max_seq_len=8192)


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "attention_layernorm", "attn_norm")
    yield from attention(c)
    yield norm(c, "feedforward_layernorm", "ffn_norm")
    yield Weight("mlp.up_proj", (c.d_ff, c.d_model))
    yield Weight("mlp.down_proj", (c.d_model, c.d_ff))
    for name, shape in XIELU.items():
        yield Weight(f"mlp.act_fn.{name}", shape, bare=True, in_file=False)


def by_layer(c: Config, name: str) -> Iterator[float]:
    for number in range(c.n_layer):
        tensor = c.saved.take(f"layers.{number}.mlp.act_fn.{name}", *XIELU[name])
        is_absent = type(tensor) is Tensor  # which is reported with the other tensors
        value = 0.0 if is_absent else float(small_values(c.saved.checkpoint, tensor).item())
        if not math.isfinite(value):
            raise WeightmillError(f"{tensor.name} is {value}. The checkpoint is damaged.")
        yield value


def fields(c: Config) -> Values:
    return decoder(c) | {f"xielu.{name}": list(by_layer(c, name)) for name in XIELU}


def mlx_config(c: Config) -> Values:
    if c.rope.scaling != "llama3":
        return {}
    scaling = {
        key: getattr(c.rope, key) for key in ("factor", "low_freq_factor", "high_freq_factor")
    }
    original = {"original_max_position_embeddings": c.rope.original_max_seq_len}
    return {"rope_scaling": {"rope_type": "llama3", **scaling, **original}}


FIXED = {"attention_bias": False, "mlp_bias": False, "post_norm": False, "qk_norm": True}
FAMILY = llama.BASE.but(
    "Apertus",
    defaults={
        "vocab_size": 131072,
        "intermediate_size": 14336,
        "hidden_act": "xielu",
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-5,
        "rope_theta": 12e6,
    },
    config={"activation": "xielu", "qk_norm": True, "rope": scaled_unless_told},
    fixed={"hidden_act": "xielu", **FIXED},
    layer=layer,
    gguf=Graph("apertus", fields, activations=("xielu",), head="always", rope_factors=True),
    mlx=Port(activations=("xielu",), any_head_size=False, config=mlx_config, needs=FIXED),
)
