"""mmproj.gguf: the vision tower and projector with which llama.cpp shows pictures to a model."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFWriter, Keys

from weightmill.errors import Problems, WrongTarget, warn
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.gguf.naming import named
from weightmill.formats.gguf.write import layout
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import FLOATS
from weightmill.layout import Layout
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields
from weightmill.models.reading.keys import note_unread
from weightmill.models.reading.registry import family_of
from weightmill.models.reading.weights import Weights
from weightmill.models.reading.wrapper import TEXT_PREFIXES
from weightmill.models.vision import siglip
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json

KIND = "mmproj"


def describe(sources: Sources, settings: Settings) -> Layout:
    return layout(named(projector_model(sources, settings), settings), stored_dtype(settings.dtype))


def stored_dtype(dtype: str) -> str:
    """A tower is small beside its model and suffers more from rounding, so it keeps 8 bits."""
    return dtype if dtype in FLOATS else "q8"


def projector_model(sources: Sources, settings: Settings) -> GgufModel:
    file = drafted_projector(sources)
    fields = dict(file.writer.kv_data[0])
    del fields[Keys.General.ARCHITECTURE]
    tensors = [Placed(**vars(tensor)) for tensor in file.tensors.values()]
    return GgufModel(file.writer.arch, fields, {}, tensors, kind=KIND)


def drafted_projector(sources: Sources) -> Draft:
    source, problems = sources.source, Problems()
    projector = siglip.PROJECTORS.get(str(source.config.get("model_type")))
    if projector is None:
        raise WrongTarget(
            f"{source.label} is neither a SmolVLM nor a Gemma 3 model with a vision tower, the two "
            "that mmproj.gguf is built for."
        )
    where = f"config.json of {source.label}"
    config = Fields(source.config, where, problems)
    values = config.section("vision_config").values
    vision = Fields(values, f"{where}, vision_config", problems, projector.defaults)
    tower = siglip.read_tower(vision)
    text_family, text, _ = family_of(source)
    width = Fields(text, where, problems, text_family.defaults).size("hidden_size")
    images = Fields(_image_processor(source), f"The image processor of {source.label}", problems)
    problems.raise_if_any()

    tensors = {
        name: tensor
        for name, tensor in sources.weights(source).items()
        if not name.startswith((*TEXT_PREFIXES, "lm_head."))
    }
    family = Family(projector.title, siglip.read_tower, {}, ignored=("position_ids",))
    prefixes = [outer + prefix for prefix in siglip.PREFIXES for outer in ("", "model.")]
    saved = Weights(family, source, tensors, prefixes)
    file = Draft(GGUFWriter(None, "clip"), saved, "generate", None)
    file.writer.add_vision_projection_dim(width)
    _add_normalisation(file, images)
    siglip.place_tower(file, tower)
    projector.place(file, tower, config, images, width)
    saved.account(problems)
    problems.raise_if_any()
    note_unread(vision, siglip.HARMLESS)
    for warning in (*vision.warnings, *images.warnings):
        warn(warning)
    return file


def _image_processor(source: Checkpoint) -> Mapping[str, Any]:
    """transformers 5 saves it inside the processor's file, and reads that first."""
    files = source.companions
    if "processor_config.json" in files:
        inner = read_json(files["processor_config.json"]).get("image_processor")
        if isinstance(inner, dict):
            return inner
    if "preprocessor_config.json" in files:
        return read_json(files["preprocessor_config.json"])
    warn(
        f"{source.label} has no preprocessor_config.json, so pictures are prepared as the "
        "published models' are. Save the processor beside the weights if yours differs."
    )
    return {}


def _add_normalisation(file: Draft, images: Fields) -> None:
    """llama.cpp computes (pixel / 255 - mean) / std, so any other rescaling goes into the two."""
    gain = 255 * (
        images.number("rescale_factor", 1 / 255) if images.flag("do_rescale", True) else 1
    )
    mean, std = [0.0] * siglip.CHANNELS, [1.0] * siglip.CHANNELS
    if images.flag("do_normalize", True):
        mean, std = _by_channel(images, "image_mean"), _by_channel(images, "image_std")
    file.writer.add_vision_image_mean([value / gain for value in mean])
    file.writer.add_vision_image_std([value / gain for value in std])


def _by_channel(images: Fields, key: str) -> list[float]:
    given = images.get(key, 0.5)
    values = given if isinstance(given, list) else [given] * siglip.CHANNELS
    if len(values) != siglip.CHANNELS:
        images.refuse(key, f"a number, or one for each of {siglip.CHANNELS} channels")
    each = (Fields({key: value}, images.where, images.problems) for value in values)
    return [channel.number(key, zero=key == "image_mean") for channel in each]
