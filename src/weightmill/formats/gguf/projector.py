"""mmproj.gguf: the vision tower and projector with which llama.cpp shows pictures to a model."""

from collections.abc import Mapping
from typing import Any

from gguf import GGUFWriter, Keys

from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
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
from weightmill.models.reading.weights import Weights
from weightmill.models.vision.projectors import PROJECTORS
from weightmill.models.vision.tower import CHANNELS, Projector, Source
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.tensor import Tensor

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
    return GgufModel(file.writer.arch, fields, {}, tensors, kind=KIND, newer=file.newer)


def has_projector(source: Checkpoint) -> bool:
    """A fine-tune of the text model may keep the whole config, and none of the towers."""
    projector = PROJECTORS.get(str(source.config.get("model_type")))
    return projector is not None and any(_is_in(projector, name) for name in source.tensors)


def drafted_projector(sources: Sources) -> Draft:
    source, problems = sources.source, Problems()
    if not has_projector(source):
        titles = ", ".join(sorted({projector.title for projector in PROJECTORS.values()}))
        raise WrongTarget(
            f"{source.label} has no vision tower of a kind that mmproj.gguf is built for: {titles}."
        )
    projector, weights = PROJECTORS[source.config["model_type"]], sources.weights(source)
    read = _source(source, weights, projector, problems)
    problems.raise_if_any()

    tensors = {name: tensor for name, tensor in weights.items() if _is_in(projector, name)}
    family = Family(projector.title, ignored=("position_ids", "inv_freq"))
    prefixes = [outer + prefix for prefix in projector.prefixes for outer in ("", "model.")]
    saved = Weights(family, source, tensors, prefixes)
    file = Draft(GGUFWriter(None, "clip"), saved, newer=projector.newer)
    file.writer.add_vision_projection_dim(read.width)
    _add_normalisation(file, read.images)
    projector.place(file, read)
    problems.raise_if_any()  # The tensors' shapes follow from values that may be stood in for.
    file.saved.account(problems)
    problems.raise_if_any()
    note_unread(read.vision, projector.harmless, source.config)
    if projector.newer:
        warn(f"The projector of a {projector.title} model needs a llama.cpp newer than build 9222.")
    return file


def image_processor(source: Checkpoint) -> Mapping[str, Any]:
    """transformers 5 saves it inside the processor's file, and reads that first."""
    inner = source.document("processor_config.json").get("image_processor")
    return inner if isinstance(inner, dict) else source.document("preprocessor_config.json")


def _is_in(projector: Projector, name: str) -> bool:
    return name.removeprefix("model.").partition(".")[0] in projector.modules


def _source(
    source: Checkpoint, weights: Mapping[str, Tensor], projector: Projector, problems: Problems
) -> Source:
    def fields(values: Mapping[str, Any], what: str, defaults: Mapping[str, Any]) -> Fields:
        return Fields(values, f"{what} of {source.label}", problems, defaults)

    def embedding() -> tuple[Tensor, Vocabulary]:
        found = [tensor for name, tensor in weights.items() if name.endswith("embed_tokens.weight")]
        if len(found) != 1 or found[0].shape[1:] != (width,):
            raise WeightmillError(f"{source.label} has no one embed_tokens of width {width}.")
        return found[0], read_vocabulary(source, found[0].rows)

    config = fields(source.config, "config.json", {})
    text = config.section("text_config") if config.given("text_config") else config
    width = text.size("hidden_size", projector.width)
    return Source(
        config=config,
        vision=fields(config.section("vision_config").values, "vision_config", projector.defaults),
        processor=fields(source.document("processor_config.json"), "The processor", {}),
        images=fields(image_processor(source), "The image processor", projector.images),
        width=width,
        embedding=embedding,
    )


def _add_normalisation(file: Draft, images: Fields) -> None:
    """llama.cpp computes (pixel / 255 - mean) / std, so any other rescaling goes into the two."""
    gain = 255 * (
        images.number("rescale_factor", 1 / 255) if images.flag("do_rescale", True) else 1
    )
    mean, std = [0.0] * CHANNELS, [1.0] * CHANNELS
    if images.flag("do_normalize", images.defaults.get("do_normalize", True)):
        mean, std = _by_channel(images, "image_mean"), _by_channel(images, "image_std")
    file.writer.add_vision_image_mean([value / gain for value in mean])
    file.writer.add_vision_image_std([value / gain for value in std])


def _by_channel(images: Fields, key: str) -> list[float]:
    given = images.get(key, images.defaults.get(key, 0.5))
    values = given if isinstance(given, list) else [given] * CHANNELS
    if len(values) != CHANNELS:
        images.refuse(key, f"a number, or one for each of {CHANNELS} channels")
    each = (Fields({key: value}, images.where, images.problems) for value in values)
    return [channel.number(key, zero=key == "image_mean") for channel in each]
