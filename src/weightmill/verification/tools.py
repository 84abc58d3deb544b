"""What verification of a target would use. A change here makes a cached result stale."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from weightmill.settings import Settings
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
    return {name: _version(name) for name in (*names, *(["peft"] if "torch" in names else []))}


def _version(package: str) -> str | None:
    # importlib.metadata takes longer to import and search than a run with nothing to do can spare.
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        return None
    for entry in sorted(os.listdir(Path(spec.origin).parent.parent)):
        if entry.startswith(f"{package}-") and entry.endswith(".dist-info"):
            return entry.removeprefix(f"{package}-").removesuffix(".dist-info")
    return "unknown"


def _program(name: str) -> str | None:
    path = shutil.which(name)
    if path is None:
        return None
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}"
