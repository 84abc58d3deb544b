"""OLMo 3: OLMo 2 with a window in three layers of four, and rotary scaling in the fourth alone."""

from dataclasses import replace

from weightmill.models import olmo2
from weightmill.models.decoder.model import Rope
from weightmill.models.gguf.fields import mixes_windows
from weightmill.models.parts.attention import rope, window_rope, windows
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Limits, Port

THETA = 500000.0


def limits(c: Config) -> Limits:
    differs = mixes_windows(c) and c.window_rope != Rope(c.rope.theta)
    return {"rotary scaling or another rope_theta in the layers with a window": differs}


FAMILY = olmo2.FAMILY.but(
    "OLMo 3",
    defaults={"rope_theta": THETA, "sliding_window": 4096},
    config={
        "sliding_windows": lambda c: windows(c, lambda layer: layer % 4 != 3),
        "rope": rope(layer_type="full_attention"),
        # In the older spelling, transformers gives rope_theta to the layers without a window alone.
        "window_rope": window_rope(THETA),
    },
    gguf=replace(olmo2.GRAPH, windows="periodic", limits=limits),
    mlx=Port(
        has_windows=True,
        limits=lambda c: {**limits(c), "layers of one type only": not mixes_windows(c)},
    ),
    view=True,
)
