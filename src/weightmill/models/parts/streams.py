"""DeepSeek's hyper-connections: several residual streams, which each block reads and mixes anew."""

from functools import partial

from weightmill.models.reading.config import Config, number, size
from weightmill.models.reading.family import Limits, Rows, Values
from weightmill.models.reading.fields import MOST_LAYERS
from weightmill.models.reading.rows import Weight

DEFAULTS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
CONFIG = {
    "streams": size("hc_mult"),
    "sinkhorn_steps": size("hc_sinkhorn_iters", most=MOST_LAYERS),
    "streams_eps": number("hc_eps", zero=True),
}
RENAMES = {
    f"hc_{block}_{part}": f"{block}_hc.{part}"
    for block in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}


def mixer(c: Config, start: str, name: str, outputs: int, scales: int) -> Rows:
    row = partial(Weight, bare=True, f32=True)
    yield row(f"{start}fn", (outputs, c.streams * c.d_model), f"{name}_fn")
    yield row(f"{start}base", (outputs,), f"{name}_base")
    yield row(f"{start}scale", (scales,), f"{name}_scale")


def connection(c: Config, block: str) -> Rows:
    """For "attn" or "ffn": weights to read each stream, to write to it, and to mix each pair."""
    return mixer(c, f"{block}_hc.", f"hc_{block}", (2 + c.streams) * c.streams, 3)


def fields(c: Config) -> Values:
    return {
        "hyper_connection.count": c.streams,
        "hyper_connection.sinkhorn_iterations": c.sinkhorn_steps,
        "hyper_connection.epsilon": c.streams_eps,
    }


def limits(c: Config) -> Limits:
    return {f"hc_mult={c.streams} (it always has 4 streams)": c.streams != 4}
