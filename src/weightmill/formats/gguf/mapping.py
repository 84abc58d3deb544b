"""A checkpoint as llama.cpp wants it."""

from gguf import GGUFWriter, Keys

from weightmill.errors import WrongTarget
from weightmill.formats.gguf.config import add_config, differences, rope_factors
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.gguf.names import BY_FAMILY, ROPE_FACTORS, Architecture
from weightmill.formats.gguf.tensors import placed_tensors
from weightmill.formats.gguf.tokenizer import tokenizer_fields
from weightmill.formats.inputs import Sources
from weightmill.models.decoder.model import DecoderConfig
from weightmill.settings import Settings
from weightmill.tensors.recipes.tensor import constant


def gguf_model(sources: Sources, settings: Settings) -> GgufModel:
    model = sources.decoder()
    architecture = _architecture(model.config)
    tensors = placed_tensors(model, architecture)
    if (factors := rope_factors(model.config)) is not None:
        tensors.insert(0, Placed(ROPE_FACTORS, factors.shape, (constant(ROPE_FACTORS, factors),)))
    writer = GGUFWriter(None, architecture.name)
    add_config(writer, model.config, architecture)
    fields = writer.kv_data[0]
    del fields[Keys.General.ARCHITECTURE]
    tokenizer = tokenizer_fields(model.vocabulary, settings.gguf_pre_tokenizer)
    return GgufModel(architecture.name, fields, tokenizer, tensors, model.checks)


def _architecture(config: DecoderConfig) -> Architecture:
    architecture = BY_FAMILY.get(config.family)
    if architecture is None:
        raise WrongTarget(f"llama.cpp has no graph for the {config.family} family.")
    if found := list(differences(config, architecture)):
        raise WrongTarget(
            f"llama.cpp would compute something else than this model does. Its {architecture.name} "
            f"graph cannot have {'; nor '.join(found)}."
        )
    return architecture
