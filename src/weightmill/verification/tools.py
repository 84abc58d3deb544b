"""Where each target's checks are, and what they use. This loads no library: every run asks."""

import os
import shutil
from dataclasses import dataclass

from weightmill.settings import Settings
from weightmill.store.libraries import version
from weightmill.verification.memory import capacity


@dataclass(frozen=True)
class Checks:
    """The module has `recognise(path, settings)`, which knows a file of its format when it sees
    one, and the function `plan(path, sources, settings)`, which gives the checks by name.
    """

    module: str
    libraries: tuple[str, ...]
    programs: tuple[str, ...] = ()
    plan: str = "plan"


_PACKERS = ("bitsandbytes", "compressed-tensors", "mlx")
_TORCH = ("torch", "transformers", "peft")
_TEXT = ("tokenizers", "sentencepiece", *_TORCH)
_GGUF = ("gguf", "jinja2", *_TEXT)
_FOLDER = ("safetensors", *_TEXT)
_LLAMA_CPP = ("llama-tokenize", "llama-results", "llama-embedding", "llama-completion")
_MTMD = "llama-mtmd-cli"
_OLLAMA = ("ollama", "llama-gguf-split")
_NCNN = Checks("verification.ncnn", _TEXT)

# A file is offered to each in this order, so the formats that say most of themselves come first.
CHECKS = {
    "model.pap": Checks("verification.pap", (*_TEXT, "jinja2")),
    "model.gguf": Checks("verification.gguf.model", _GGUF, _LLAMA_CPP),
    "adapter.gguf": Checks("verification.gguf.adapter", _GGUF, _LLAMA_CPP),
    "mmproj.gguf": Checks("verification.gguf.model", _GGUF, (_MTMD,), "projector_plan"),
    "release": Checks("verification.release", _GGUF, (*_LLAMA_CPP, _MTMD, *_OLLAMA)),
    "mlx": Checks("verification.mlx", (*_FOLDER, "mlx", "mlx-lm")),
    "vllm": Checks("verification.vllm", (*_FOLDER, "compressed-tensors")),
    "model.ncnn.param": _NCNN,
    "model.ncnn.bin": _NCNN,
    "model_tokenizer.bin": Checks("verification.ncnn", _TEXT, plan="tokenizer_plan"),
    "ggml-model.bin": Checks(
        "verification.whisper", ("tokenizers", *_TORCH), ("whisper-cli", "espeak-ng")
    ),
    "bf16": Checks("verification.bf16", _FOLDER),
    "merged": Checks("verification.merged", ("safetensors",)),
    "experts": Checks("verification.experts", ("safetensors",)),
}


def available(target: str, settings: Settings) -> dict[str, str | None]:
    """An identity for each library and program, or None where it is not installed.

    A change in it makes a cached result stale.
    """
    found = libraries(target) | {name: version(name) for name in _PACKERS}
    found.update({name: _program(name) for name in CHECKS[target].programs})
    if "torch" in found:
        found["memory"] = str(settings.verify_memory or capacity())
    return found


def libraries(target: str) -> dict[str, str | None]:
    return {name: version(name) for name in CHECKS[target].libraries}


def _program(name: str) -> str | None:
    path = shutil.which(name)
    if path is None:
        return None
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns}"
