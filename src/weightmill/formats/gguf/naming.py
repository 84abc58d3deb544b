"""The name that a GGUF file gives its model, and that of the file in a release."""

import os
import re
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.model import GgufModel
from weightmill.gguf_types import label
from weightmill.settings import NO_NAME, Settings
from weightmill.sources.checkpoints.files import is_unicode

LONGEST_STEM = 200  # of a file name's 255 bytes
UNNAMED = "model"
# llama.cpp drops the spaces after special tokens if it finds this in a model's name.
_STRIPPING = re.compile("(phi)-?(3)", re.IGNORECASE)


def model_name(settings: Settings) -> str | None:
    """Never a local folder's name, which would make the bytes depend on where the source lies."""
    if settings.model_name is not None or os.path.isabs(settings.source):
        return None if settings.model_name in ("", NO_NAME) else settings.model_name
    return settings.source.rpartition("/")[2]


def file_stem(name: str, dtype: str) -> str:
    """By GGUF's naming convention, without what some system forbids in a file's name."""
    visible = "".join(character if character.isprintable() else " " for character in name)
    plain = re.sub(r'[ /\\:*?"<>|]+', "-", visible.strip()).lstrip(".-")
    if not plain or len(plain.encode(errors="replace")) > LONGEST_STEM:
        raise WeightmillError(
            f"model_name={name:.80} cannot name a file. Choose one of 1 to {LONGEST_STEM} bytes, "
            "such as Acme-1B."
        )
    return f"{plain}-{label(dtype)}"


def named(model: GgufModel, settings: Settings) -> GgufModel:
    name = model_name(settings)
    if name is None:
        return model
    if not is_unicode(name):
        raise WeightmillError(f"model_name={name!a} is not UTF-8 text.")
    field = {Keys.General.NAME: GGUFValue(_harmless(name, model), GGUFValueType.STRING)}
    is_copied = Keys.General.ARCHITECTURE in model.fields
    return replace(model, fields={**({} if is_copied else field), **model.fields, **field})


def _harmless(name: str, model: GgufModel) -> str:
    """The name, spelt so that llama.cpp tokenises as it does under the model's own."""
    own = model.fields.get(Keys.General.NAME)
    if own is None or not _STRIPPING.search(str(own.value)):
        return _STRIPPING.sub(r"\1 \2", name) if Keys.Tokenizer.LIST in model.tokenizer else name
    return name if _STRIPPING.search(name) else f"{name} (Phi-3)"
