"""OLMo 3: OLMo 2 with a window in three layers of four, and rotary scaling in the fourth alone."""

from dataclasses import replace

from weightmill.models import llama, olmo2
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.gguf.config import mixes_windows
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields

THETA = 500000.0
DEFAULTS = {**olmo2.DEFAULTS, "rope_theta": THETA, "sliding_window": 4096}


def read_config(fields: Fields) -> DecoderConfig:
    config = olmo2.read_config(fields, layer_type="full_attention")
    config = replace(config, sliding_windows=llama.periodic_windows(fields, config.n_layer, 4))
    # In the older spelling, transformers gives rope_theta to the layers without a window alone.
    window_rope = llama.window_rope(fields, config, THETA)
    return replace(config, window_rope=window_rope)


def place(config: DecoderConfig, file: Draft) -> None:
    thetas = {rope.theta for rope in (config.rope, config.window_rope) if rope}
    if mixes_windows(config) and len(thetas) > 1:
        file.refuse("another rope_theta in the layers with a window")


ARCHITECTURE = replace(
    olmo2.ARCHITECTURE, windows=True, carries=(*olmo2.ARCHITECTURE.carries, *llama.WINDOW_ROPE)
)
FAMILY = Family(
    "OLMo 3", read_config, DEFAULTS, olmo2.NAMES, architecture=ARCHITECTURE, place=place
)
