"""The targets: what each is called, what describes it and which settings it reads."""

from dataclasses import dataclass

from weightmill.errors import WeightmillError
from weightmill.gguf_types import FLOATS, GGUF_DTYPES, by_llama_quantize
from weightmill.settings import Settings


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
            ("dtype", "pap_version", "context_length"),
            dtypes=("f32", "f16", "q8"),
        ),
        Target(
            "model.gguf",
            "weightmill.formats.gguf.derived",
            "serialize_weights",
            (
                *("dtype", "context_length", "gguf_pre_tokenizer"),
                *("tensor_types", "task", "model_name"),
            ),
            dtypes=GGUF_DTYPES,
            files=("imatrix",),
        ),
        Target(
            "mmproj.gguf",
            "weightmill.formats.gguf.projector",
            "serialize_weights",
            ("dtype", "model_name"),
        ),
        Target(
            "imatrix.gguf",
            "weightmill.formats.gguf.calibration",
            "serialize_weights",
            ("context_length", "gguf_pre_tokenizer", "task"),
            files=("calibration",),
        ),
        Target(
            "release",
            "weightmill.release.write",
            "serialize_weights",
            (
                *("quants", "context_length", "gguf_pre_tokenizer"),
                *("tensor_types", "task", "model_name", "max_file_size"),
            ),
            files=("imatrix", "evaluation"),
            is_folder=True,
        ),
        Target(
            "mlx",
            "weightmill.formats.mlx.write",
            "serialize_weights",
            ("mlx_bits", "mlx_group_size"),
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
        Target("bf16", "weightmill.formats.bf16.write", "dequantize_fp8", is_folder=True),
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
    if target.dtypes and settings.dtype not in target.dtypes:
        others = [other.name for other in TARGETS.values() if settings.dtype in other.dtypes]
        raise WeightmillError(
            f"{target.name} cannot hold dtype={settings.dtype}: choose one of "
            f"{', '.join(target.dtypes)}, or build {' or '.join(others)}."
        )


def _gguf_dtypes(target: Target, settings: Settings) -> tuple[str, ...]:
    return {"model.gguf": (settings.dtype,), "release": settings.quants}.get(target.name, ())


def needs_calibration(target: Target, settings: Settings) -> bool:
    """Whether imatrix.gguf is to be built first. Types of 8 bits and more use no matrix."""
    dtypes = _gguf_dtypes(target, settings)
    is_used = bool(set(dtypes) - {*FLOATS, "q8"} or (dtypes and settings.tensor_types))
    return settings.calibration is not None and (is_used or target.name == "release")


def programs_of(target: Target, settings: Settings) -> dict[str, str]:
    """The programs of llama.cpp that the target would run, by the rule that runs each."""
    programs = {"imatrix.gguf": {"compute_imatrix": "llama-imatrix"}}.get(target.name, {})
    if any(
        by_llama_quantize(each, settings.tensor_types) for each in _gguf_dtypes(target, settings)
    ):
        programs["quantize_gguf"] = "llama-quantize"
    if target.name == "release":
        programs["measure_reference"] = "llama-perplexity"
    return programs


def verified_with(name: str) -> tuple[str, ...]:
    """The targets that must stand together for this one to be verified."""
    if name.startswith("model.ncnn."):
        return ("model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin")
    return (name,)
