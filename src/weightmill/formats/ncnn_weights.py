"""model.ncnn.bin: every array in float32, with no header."""

from weightmill.architectures.model import Decoder
from weightmill.formats.ncnn_model import arrays
from weightmill.layout import Layout
from weightmill.recipes.floats import Floats
from weightmill.settings import Settings
from weightmill.sources import Sources


def describe(sources: Sources, settings: Settings) -> Layout:
    return layout(sources.decoder())


def layout(model: Decoder) -> Layout:
    return [*model.checks, *(Floats(placed.tensor, "F32") for placed in arrays(model).values())]
