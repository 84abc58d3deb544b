"""The name that a GGUF file gives its model, and that of the file in a release."""

import os
import re
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError, warn
from weightmill.formats.gguf.model import GgufModel
from weightmill.gguf_types import label
from weightmill.settings import Settings
from weightmill.sources.checkpoints.files import is_unicode

LONGEST_STEM = 200  # of a file name's 255 bytes
_PHI3_TOKENS = {"</s>", "<unk>", "<s>", "<|endoftext|>"}


def model_name(settings: Settings) -> str | None:
    """Never a local folder's name, which would make the bytes depend on where the source lies."""
    if settings.model_name is not None or os.path.isabs(settings.source):
        return None if settings.model_name in ("", "none") else settings.model_name
    return settings.source.rpartition("/")[2]


def file_stem(name: str, dtype: str) -> str:
    """By GGUF's naming convention, without what some system forbids in a file's name."""
    plain = re.sub(r'[\s\x00-\x1f/\\:*?"<>|]+', "-", name.strip()).lstrip(".-")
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
    name = _harmless(name, model, is_chosen=settings.model_name is not None)
    if name is None:
        return model
    field = {Keys.General.NAME: GGUFValue(name, GGUFValueType.STRING)}
    is_copied = Keys.General.ARCHITECTURE in model.fields
    return replace(model, fields={**({} if is_copied else field), **model.fields, **field})


def _says_phi3(name: str) -> bool:
    return "phi-3" in name.lower() or "phi3" in name.lower()


def _harmless(name: str, model: GgufModel, *, is_chosen: bool) -> str | None:
    """llama.cpp drops the spaces after special tokens if a model's name says that it is Phi-3."""
    own = model.fields.get(Keys.General.NAME)
    is_phi3 = own is not None and _says_phi3(str(own.value))
    tokens = model.tokenizer.get(Keys.Tokenizer.LIST)
    if tokens is None or _says_phi3(name) == is_phi3:
        return name
    if is_phi3:
        warn(f'The model is named "{name} (Phi-3)": llama.cpp needs that to tokenise it rightly.')
        return f"{name} (Phi-3)"
    fault = f"llama.cpp would take a model named {name} for Phi-3"
    if not is_chosen:
        warn(f"{fault}, whose tokenizer this is not. The file has no name unless you set one.")
        return None
    if _PHI3_TOKENS.difference(tokens.value):
        raise WeightmillError(
            f"{fault}, and fail to load it. Choose a model_name without phi-3 or phi3 in it."
        )
    warn(f"{fault}, and drop the spaces after its special tokens.")
    return name
