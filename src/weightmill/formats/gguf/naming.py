"""The name that a GGUF file gives its model."""

import os
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError, warn
from weightmill.formats.gguf.model import GgufModel
from weightmill.settings import Settings
from weightmill.sources.checkpoints.files import is_unicode

_PHI3_TOKENS = {"</s>", "<unk>", "<s>", "<|endoftext|>"}


def model_name(settings: Settings) -> str | None:
    """Never a local folder's name, which would make the bytes depend on where the source lies."""
    if settings.model_name is not None or os.path.isabs(settings.source):
        return settings.model_name
    return settings.source.rpartition("/")[2]


def named(model: GgufModel, settings: Settings) -> GgufModel:
    name = model_name(settings)
    if name is None:
        return model
    if not is_unicode(name):
        raise WeightmillError(f"model_name={name!a} is not UTF-8 text.")
    _check_effect(model, name)
    field = {Keys.General.NAME: GGUFValue(name, GGUFValueType.STRING)}
    is_copied = Keys.General.ARCHITECTURE in model.fields
    return replace(model, fields={**({} if is_copied else field), **model.fields, **field})


def _says_phi3(name: str) -> bool:
    return "phi-3" in name.lower() or "phi3" in name.lower()


def _check_effect(model: GgufModel, name: str) -> None:
    """llama.cpp tokenises a model as Phi-3 if its name says that it is one."""
    own = model.fields.get(Keys.General.NAME)
    was_phi3 = own is not None and _says_phi3(str(own.value))
    tokens = model.tokenizer.get(Keys.Tokenizer.LIST)
    if tokens is None or _says_phi3(name) == was_phi3:
        return
    if not was_phi3 and _PHI3_TOKENS.difference(tokens.value):
        raise WeightmillError(
            f"llama.cpp would take a model named {name} for Phi-3, and fail to load it for want "
            "of that model's tokens. Set a model_name without phi-3 or phi3 in it."
        )
    if was_phi3 or model.architecture not in ("phi3", "phimoe"):
        warn(
            "llama.cpp drops the spaces after special tokens if, and only if, a model's name "
            f"holds phi-3 or phi3. The name {name} therefore changes how this one tokenises."
        )
