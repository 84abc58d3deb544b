"""What verification of a target would use. A change here makes a cached result stale."""

import os
import shutil

from weightmill.settings import Settings
from weightmill.store.libraries import version
from weightmill.verification.memory import capacity

TOKENIZERS = ("tokenizers", "sentencepiece")
REFERENCE = ("torch", "transformers")
LIBRARIES = {
    "model.pap": (*TOKENIZERS, *REFERENCE),
    "model.ncnn.param": (*TOKENIZERS, *REFERENCE),
    "model.ncnn.bin": (*TOKENIZERS, *REFERENCE),
    "model_tokenizer.bin": (*TOKENIZERS, "transformers"),
    "model.gguf": ("gguf", *TOKENIZERS, *REFERENCE),
    "ggml-model.bin": ("tokenizers", *REFERENCE),
    "bf16": ("safetensors", *TOKENIZERS, *REFERENCE),
    "merged": ("safetensors",),
    "experts": ("safetensors",),
}
PROGRAMS = {
    "model.gguf": ("llama-tokenize", "llama-results"),
    "ggml-model.bin": ("whisper-cli", "espeak-ng"),
}


def available(target: str, settings: Settings) -> dict[str, str | None]:
    """An identity for each library and program, or None where it is not installed."""
    found = libraries(target)
    found.update({name: _program(name) for name in PROGRAMS.get(target, ())})
    if "torch" in found:
        found["memory"] = str(settings.verify_memory or capacity())
    return found


def libraries(target: str) -> dict[str, str | None]:
    names = LIBRARIES[target]
    # The source itself may be an adapter, so the settings don't tell whether PEFT is needed.
    return {name: version(name) for name in (*names, *(["peft"] if "torch" in names else []))}


def _program(name: str) -> str | None:
    path = shutil.which(name)
    if path is None:
        return None
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}"
