"""Phi-1 to Phi-2: parallel blocks after one layer norm, and a bias on every matrix."""

from weightmill.models import llama
from weightmill.models.decoder.anatomy import ATTENTION
from weightmill.models.parts.attention import output, projections, rope
from weightmill.models.parts.stack import head_first, norm
from weightmill.models.reading.config import Config, number
from weightmill.models.reading.family import GELU, Graph, Port, Rows
from weightmill.models.reading.rows import Weight


def layer(c: Config, number: int) -> Rows:
    yield norm(c, "input_layernorm")
    yield from (*projections(c), output(c, "self_attn.dense"))
    yield Weight("mlp.fc1", (c.d_ff, c.d_model), "ffn_up", bias=True)
    yield Weight("mlp.fc2", (c.d_model, c.d_ff), "ffn_down", bias=True)


def tensors(c: Config) -> Rows:
    yield from head_first(c, "final_layernorm")
    yield Weight("lm_head.bias", (c.vocab_size,), "output", ending=".bias")


FAMILY = llama.BASE.but(
    "Phi",
    defaults={
        "vocab_size": 51200,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    },
    config={
        "norm": "layer",
        "norm_eps": number("layer_norm_eps", zero=True),
        "biases": ATTENTION,
        "rope": rope(partial="partial_rotary_factor"),
    },
    fixed={"qk_layernorm": False},
    tensors=tensors,
    layer=layer,
    tasks=("generate",),
    gguf=Graph("phi2", activations=GELU, biases=True, any_head_size=False, head="always"),
    mlx=Port(
        head="always",
        activations=GELU,
        scalings=(),
        any_head_size=False,
        config=lambda c: {"partial_rotary_factor": c.rope.fraction},
        unread=("rms_norm_eps",),
    ),
)
