"""EXAONE 4: OLMo 2's norms, with one for each head. With a window, only its layers rotate."""

from weightmill.models import llama, olmo2
from weightmill.models.gguf.fields import header, period, rotary
from weightmill.models.parts.attention import slides, window
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Graph, Limits, Port, Values

LAYERS_OF_32B = 64  # llama.cpp gives windows to a model of this depth, and to no other


def sliding(c: Config) -> tuple[bool, ...]:
    pattern = c.fields.get("sliding_window_pattern")
    every = len(pattern) if isinstance(pattern, str) else 0  # such as LLLG
    every = every or c.fields.size("sliding_window_pattern", least=0) or 1
    return slides(c, lambda layer: c.window and (layer + 1) % every)


def fields(c: Config) -> Values:
    every = period(c.slides)
    windows = {"attention.sliding_window": c.window, "attention.sliding_window_pattern": every}
    return header(c) | rotary(c) | (windows if c.window else {})


def mlx_limits(c: Config) -> Limits:
    return {"a window and layers of one type only": c.window and len(set(c.slides)) < 2}


def limits(c: Config) -> Limits:
    is_deep = c.n_layer == LAYERS_OF_32B
    return {
        **mlx_limits(c),
        f"a window unless it has {LAYERS_OF_32B} layers": c.window and not is_deep,
        f"{LAYERS_OF_32B} layers without a window": is_deep and not c.window,
        "these layer_types": c.window and not period(c.slides),
    }


def mlx_config(c: Config) -> Values:
    pattern = "".join("GL"[each] for each in c.slides) if c.window else None
    return {"head_dim": c.head_dim, "sliding_window_pattern": pattern}


FAMILY = llama.BASE.but(
    "EXAONE 4",
    defaults={
        "vocab_size": 102400,
        "intermediate_size": 16384,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    },
    config={"qk_norm": True, "window": window, "slides": sliding},
    harmless=("reorder_qk_norm",),
    layer=olmo2.layer,
    gguf=Graph("exaone4", fields, any_head_size=False, rope_factors=True, limits=limits),
    mlx=Port(limits=mlx_limits, config=mlx_config, needs={"rope_scaling": None}),
)
