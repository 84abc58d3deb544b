"""model.gguf, judged by llama.cpp where it is installed."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
from gguf import Keys

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Contents
from weightmill.formats.gguf.header import read_header
from weightmill.formats.gguf.names import ROPE_FACTORS
from weightmill.formats.gguf.read import read
from weightmill.formats.inputs import Sources
from weightmill.models.decoder.model import Decoder, DecoderConfig, Rope
from weightmill.models.decoder.rope import frequencies
from weightmill.runtime import llama_cpp
from weightmill.settings import Settings
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.ggml import decode_blocks
from weightmill.verification.behaviour import Prompt, check_behaviour, subject_of
from weightmill.verification.checks import Finding, Plan
from weightmill.verification.logits import limits_for
from weightmill.verification.reference import require_program
from weightmill.verification.tensors import check_tensors, with_head
from weightmill.verification.tokens import check_ids, check_vocabulary, departure, source_tokenizer

RUNTIME = "llama.cpp"
PACKAGE = "llama.cpp, for example from conda-forge"


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    model, contents = sources.decoder(), cache(partial(read, path))

    def tensors() -> Finding:
        weights = contents().weights
        # Some of llama.cpp's graphs cannot tie, and are given the embedding twice.
        return check_tensors(with_head(model) if "lm_head" in weights else model.tensors, weights)

    def token_ids() -> Finding:
        require_program(llama_cpp.TOKENIZE, PACKAGE)
        source = source_tokenizer(sources.source, model.vocabulary)
        return check_ids(source, RUNTIME, partial(_tokenize, path, model.vocabulary))

    def logits() -> Finding:
        require_program(llama_cpp.EVALUATE, PACKAGE)
        # Even on f32 weights, llama.cpp takes GELU from a table of f16 values.
        in_f16 = settings.dtype == "f32" and model.config.activation != "silu"
        limits = limits_for("f16" if in_f16 else settings.dtype)
        return check_behaviour(sources, subject_of(model), limits, RUNTIME, partial(_logits, path))

    return {
        "tensors": tensors,
        "configuration": lambda: _check_fields(path, model, contents()),
        "vocabulary": lambda: check_vocabulary(token_bytes(model.vocabulary), contents().tokens),
        "token_ids": token_ids,
        "logits": logits,
    }


def _check_fields(path: Path, model: Decoder, contents: Contents) -> Finding:
    """The numbers that no tensor's shape gives away, and that coarse logits could hide."""
    config = model.config
    eps = Keys.Attention.LAYERNORM_RMS_EPS if config.norm == "rms" else Keys.Attention.LAYERNORM_EPS
    # Each with its value, and with what llama.cpp assumes when it is absent.
    fields: dict[str, tuple[float, float | None]] = {
        Keys.LLM.BLOCK_COUNT: (config.n_layer, None),
        Keys.Attention.HEAD_COUNT: (config.n_head, None),
        Keys.Attention.HEAD_COUNT_KV: (config.n_kv_head, config.n_head),
        eps: (config.norm_eps, None),
        Keys.Attention.SCALE: (
            config.attention_scale or config.head_dim**-0.5,
            config.head_dim**-0.5,
        ),
        Keys.LLM.EMBEDDING_SCALE: (config.embedding_multiplier, 1),
        Keys.LLM.RESIDUAL_SCALE: (config.residual_multiplier, 1),
        Keys.LLM.LOGIT_SCALE: (config.logits_divisor, 1),
    }
    if config.rope:
        fields[Keys.Rope.FREQ_BASE] = config.rope.theta, 10_000
    if config.experts:
        fields[Keys.LLM.EXPERT_USED_COUNT] = config.experts.top_k, None
    faults = []
    for template, (expected, assumed) in fields.items():
        key = template.format(arch=contents.metadata.get(Keys.General.ARCHITECTURE))
        found = contents.metadata.get(key, assumed)
        if not (isinstance(found, int | float) and math.isclose(found, expected, rel_tol=1e-6)):
            faults.append(f"{key} is {found}, and the source has {expected}")
    return Finding([*faults, *_scaling_faults(path, config)], {"fields": len(fields)})


def _scaling_faults(path: Path, config: DecoderConfig) -> Iterator[str]:
    """Rotary scaling as llama.cpp will apply it. It acts on long texts, so no prompt shows it."""
    if config.rope is None:
        return
    header = read_header(path)
    architecture = header.fields.get(Keys.General.ARCHITECTURE)

    def number(template: str, assumed: float) -> float:
        value = header.fields.get(template.format(arch=architecture), assumed)
        return value if isinstance(value, int | float) and value > 0 else math.nan

    kind = str(header.fields.get(Keys.Rope.SCALING_TYPE.format(arch=architecture), "linear"))
    factor, amplitude = (
        number(Keys.Rope.SCALING_FACTOR, 1),
        number(Keys.Rope.SCALING_ATTN_FACTOR, 1),
    )
    written = Rope(config.rope.theta, "none" if kind == "none" else "linear", factor)
    if kind == "yarn":
        original = number(Keys.Rope.SCALING_ORIG_CTX_LEN, config.max_seq_len)
        written = Rope(config.rope.theta, "yarn", factor, int(original) if original >= 1 else 1)
        amplitude *= 1 + 0.1 * math.log(max(factor, 1))
    found, expected = (frequencies(rope, config.head_dim) for rope in (written, config.rope))
    for info in header.tensors:
        if info.name == ROPE_FACTORS:
            if info.shape != found.shape:
                yield f"{info.name} has shape {info.shape}, not {found.shape}"
                return
            factors = decode_blocks(info.name, str(path), info.offset, info.shape, info.encoding)
            found = found / factors.load()
    if not np.allclose(found, expected, rtol=1e-5, atol=0):
        yield f"the rotary frequencies are not the source's, whose scaling is {config.rope.scaling}"
    if not math.isclose(amplitude, config.rope.attention_factor, rel_tol=1e-5):
        yield (
            f"the rotary attention factor is {amplitude:g}, and the source has "
            f"{config.rope.attention_factor:g}"
        )


def _tokenize(path: Path, vocabulary: Vocabulary, text: str) -> list[int]:
    ids = llama_cpp.tokenize(path, text)
    # llama-tokenize frames a text only if the file asks for BOS.
    only_eos = vocabulary.add_eos and not vocabulary.add_bos
    eos = [vocabulary.special["eos"]] if only_eos else []
    return ids if ids[-1:] == eos else ids + eos


def _logits(path: Path, prompts: Mapping[str, Prompt]) -> Iterator[Array]:
    for name, prompt in prompts.items():
        ids, logits = llama_cpp.evaluate(path, prompt.text)
        if ids != prompt.ids:
            raise WeightmillError(departure(name, prompt.ids, ids))
        yield logits
