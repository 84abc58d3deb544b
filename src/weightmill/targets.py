"""The targets: what each is called, what describes it and which settings it reads."""

import os
from dataclasses import dataclass

from weightmill.errors import WeightmillError
from weightmill.gguf_types import FLOATS, GGUF_DTYPES
from weightmill.settings import NO_EVALUATION, Settings


@dataclass(frozen=True)
class Target:
    name: str
    module: str  # has `describe(sources, settings)`
    rule: str  # the rule that makes its parts
    settings: tuple[str, ...] = ()  # those that shape its bytes, apart from the inputs
    dtypes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ("source", "adapter")
    files: tuple[str, ...] = ()  # the settings that name single files which it reads
    is_folder: bool = False
    has_weights: bool = True


TARGETS = {
    target.name: target
    for target in (
        Target(
            "model.pap",
            "weightmill.formats.pap.write",
            "serialize_weights",
            ("dtype", "pap_version", "context_length", "eos_token"),
            files=("chat_template",),
            dtypes=("f32", "f16", "q8"),
        ),
        Target(
            "model.gguf",
            "weightmill.formats.gguf.write",
            "serialize_weights",
            (
                *("dtype", "context_length", "gguf_pre_tokenizer"),
                *("tensor_types", "task", "model_name", "eos_token"),
            ),
            dtypes=GGUF_DTYPES,
            files=("imatrix", "calibration", "chat_template"),
        ),
        Target(
            "mmproj.gguf",
            "weightmill.formats.gguf.projector",
            "serialize_weights",
            ("dtype", "model_name"),
        ),
        Target(
            "imatrix.gguf",
            "weightmill.runtime.imatrix",
            "serialize_weights",
            ("context_length", "gguf_pre_tokenizer", "task"),
            files=("calibration", "chat_template"),
        ),
        Target(
            "calibration",
            "weightmill.fitting.calibration",
            "serialize_weights",
            ("device",),
            files=("calibration", "chat_template"),
            is_folder=True,
        ),
        Target(
            "adapter.gguf",
            "weightmill.formats.gguf.adapter",
            "serialize_weights",
            ("dtype", "model_name"),
            dtypes=(*FLOATS, "q8"),
        ),
        Target(
            "release",
            "weightmill.release.write",
            "serialize_weights",
            (
                *("quants", "context_length", "gguf_pre_tokenizer"),
                *("tensor_types", "task", "model_name", "max_file_size"),
                *("eos_token", "system", "max_kl", "device"),
            ),
            files=("imatrix", "calibration", "evaluation", "chat_template", "card"),
            is_folder=True,
        ),
        Target(
            "mlx",
            "weightmill.formats.mlx.write",
            "serialize_weights",
            ("mlx_bits", "mlx_group_size", "context_length", "eos_token", "model_name"),
            files=("chat_template", "card"),
            is_folder=True,
        ),
        Target(
            "vllm",
            "weightmill.formats.vllm.write",
            "serialize_weights",
            ("scheme", "eos_token", "model_name"),
            files=("calibration", "chat_template", "card"),
            is_folder=True,
        ),
        Target(
            "model.ncnn.param",
            "weightmill.formats.ncnn.graph",
            "emit_graph",
            ("context_length",),
            has_weights=False,
        ),
        Target(
            "model.ncnn.bin",
            "weightmill.formats.ncnn.weights",
            "serialize_weights",
            ("context_length",),
        ),
        Target(
            "model_tokenizer.bin",
            "weightmill.formats.ncnn.tokenizer",
            "export_tokenizer",
            has_weights=False,
        ),
        Target(
            "ggml-model.bin",
            "weightmill.formats.whisper.write",
            "serialize_weights",
            ("dtype",),
            dtypes=("f32", "f16", "q8"),
        ),
        Target(
            "bf16",
            "weightmill.formats.bf16.write",
            "dequantize_fp8",
            ("eos_token",),
            files=("chat_template",),
            is_folder=True,
        ),
        Target(
            "merged",
            "weightmill.formats.merged.write",
            "merge_mtp",
            ("mtp_prefix", "max_shard_size"),
            inputs=("source", "adapter", "quantized"),
            is_folder=True,
        ),
        Target(
            "experts",
            "weightmill.formats.experts.write",
            "pack_experts",
            (
                *("expert_bits", "expert_group_size"),
                *("expert_layers", "expert_projections", "expert_layouts"),
            ),
            is_folder=True,
        ),
    )
}

SUMMARY = "summary.tsv"
ENCODING_RULES = (
    *("dequantize_fp8", "merge_mtp", "export_tokenizer"),
    *("emit_graph", "serialize_weights", "pack_experts"),
)

# The setting that holds the hub revision of each input.
REVISIONS = {"source": "revision", "adapter": "adapter_revision", "quantized": "quantized_revision"}


def check_dtype(target: Target, settings: Settings) -> None:
    dtype = "q4_k_m" if _is_fitted(settings.dtype) else settings.dtype  # as any mix
    if target.dtypes and dtype not in target.dtypes:
        others = [other.name for other in TARGETS.values() if dtype in other.dtypes]
        raise WeightmillError(
            f"{target.name} cannot hold dtype={settings.dtype}: choose one of "
            f"{', '.join(target.dtypes)}, or build {' or '.join(others)}."
        )


def _is_fitted(dtype: str) -> bool:
    return dtype.startswith("fit-")


def _gguf_dtypes(target: Target, settings: Settings) -> tuple[str, ...]:
    return {"model.gguf": (settings.dtype,), "release": settings.quants}.get(target.name, ())


def prerequisites(target: Target, settings: Settings) -> dict[str, str]:
    """The targets that are built from `calibration` first, by the setting that then names each."""
    if settings.calibration is None:
        return {}
    dtypes = _gguf_dtypes(target, settings)
    named = {dtype for dtype in dtypes if not _is_fitted(dtype)}
    first = {}
    # Types of 8 bits and more use no matrix, but a release holds one for others to use.
    # It also plots each fitted file beside a named type, which gets the matrix.
    is_text = not os.path.isdir(settings.calibration)
    is_plotted = is_text and settings.evaluation != NO_EVALUATION
    is_shipped = target.name == "release" and (named or is_plotted)
    is_used = named - {*FLOATS, "q8"} or (named and settings.tensor_types)
    if settings.imatrix is None and (is_used or is_shipped):
        first["imatrix"] = "imatrix.gguf"
    is_fed_back = target.name == "vllm" and settings.scheme == "w4a16"
    if (is_fed_back or any(map(_is_fitted, dtypes))) and is_text:
        first["calibration"] = "calibration"
    return first


def verified_with(name: str) -> tuple[str, ...]:
    """The targets that must stand together for this one to be verified."""
    if name.startswith("model.ncnn."):
        return ("model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin")
    return (name,)
