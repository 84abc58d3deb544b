"""model.ncnn.bin: every array in float32, with no header."""

from weightmill.formats.inputs import Sources
from weightmill.formats.ncnn.model import arrays
from weightmill.layout import Layout
from weightmill.models.decoder.model import Decoder
from weightmill.settings import Settings
from weightmill.tensors.recipes.floats import Floats


def describe(sources: Sources, settings: Settings) -> Layout:
    return layout(sources.decoder())


def layout(model: Decoder) -> Layout:
    return [*model.checks, *(Floats(placed.tensor, "F32") for placed in arrays(model).values())]
