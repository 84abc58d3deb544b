"""A clean source for every target, and builds of it and of its variants."""

import shutil
from pathlib import Path

import pytest
from fp8_models import files_of
from models import tiny_model
from support import build, settings_for, sha256
from whisper_models import tiny_whisper

from weightmill.errors import WeightmillError
from weightmill.formats.detect import detect, read_output
from weightmill.formats.inputs import Sources
from weightmill.formats.offers import describe
from weightmill.targets import TARGETS

PAP, GGUF, WHISPER = "model.pap", "model.gguf", "ggml-model.bin"
GRAPH, NCNN, TOKENIZER = "model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin"
EVERY_TARGET = (PAP, GGUF, GRAPH, NCNN, TOKENIZER, WHISPER, "bf16", "merged", "experts")
DECODERS = (PAP, GGUF, GRAPH, NCNN)  # those that read a language model's config and all its tensors
WITH_TOKENS = (PAP, GGUF, TOKENIZER)

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": {**LLAMA3, "original_max_position_embeddings": 32},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
}

MOE = {"num_experts": 12, "moe_intermediate_size": 64}  # twelve, so that 10 can sort before 2
MAKERS = {
    "whisper": lambda folder: tiny_whisper(folder, max_source_positions=20),
    "tied": lambda folder: tiny_model("llama", folder, tie_word_embeddings=True),
    "qwen3_moe": lambda folder: tiny_model("qwen3_moe", folder, **MOE),
    "granitemoe": lambda folder: tiny_model(
        "granitemoe", folder, num_local_experts=12, intermediate_size=64
    ),
    "mixtral": lambda folder: tiny_model(
        "mixtral", folder, num_local_experts=12, intermediate_size=64
    ),
}


def for_targets(targets=EVERY_TARGET):
    return pytest.mark.parametrize("target", targets)


def digests(output):
    return files_of(output) if output.is_dir() else sha256(output)


def contents_of(output):
    return read_output(output, detect(output))


class Mill:
    """Makes each clean source, and each clean build, once for all tests."""

    def __init__(self, root: Path):
        self.root = root

    def source(self, kind):
        folder = self.root / "sources" / kind
        if not folder.exists():
            MAKERS[kind](folder) if kind in MAKERS else tiny_model(kind, folder)
        return folder

    def kind_for(self, target):
        return {WHISPER: "whisper", "experts": "qwen3_moe"}.get(target, "llama")

    def source_for(self, target):
        return self.source(self.kind_for(target))

    def copy_for(self, target, folder):
        return shutil.copytree(self.source_for(target), folder / "source")

    def settings(self, target, kind=None):
        """output/merged takes layer 1 from the source, and the rest from the clean one."""
        if target != "merged":
            return {}
        return {"quantized": self.source(kind or "llama"), "mtp_prefix": "model.layers.1."}

    def build(self, folder, target, source, **settings):
        return build(folder, target, source=source, **self.settings(target) | settings)

    def clean(self, target, kind=None):
        kind = kind or self.kind_for(target)
        folder = self.root / "builds" / kind
        if not (folder / "output" / target).exists():
            self.build(folder, target, self.source(kind))
        return folder / "output" / target

    def refusal(self, target, source, *, while_encoding=False, **settings):
        """The message, which must come before any encoding and leave the last output alone."""
        output = self.clean(target)
        before, folder = digests(output), output.parent.parent
        settings = self.settings(target) | settings | {"source": source}
        with pytest.raises(WeightmillError) as caught:
            if while_encoding:
                build(folder, target, **settings)
            else:
                resolved = settings_for(folder, **settings)
                describe(TARGETS[target], Sources(resolved), resolved)
        assert digests(output) == before
        return str(caught.value)
