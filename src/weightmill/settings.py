"""The settings. Their validation, `--help` and config/config.schema.yaml all come from here."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from weightmill.gguf_types import GGUF_DTYPES
from weightmill.losses import LOSSES

EXAMPLE = Path(__file__).parent / "example"
DEFAULT_CACHE = ".weightmill"
NO_NAME = "none"  # as `model_name`: write no general.name, even for a hub source
NO_EVALUATION = "none"


def _is(description: str) -> Meta:
    return Meta(description=description)


def _word(choices: Iterable[str], pattern: str = "", examples: str = "") -> Meta:
    """One of some words, or one that matches the pattern, in any letter case."""
    words = tuple(choices)
    options = [*(word.replace(".", r"\.") for word in words), *filter(None, [pattern])]
    extra = {"form": "word", "choices": words, "examples": examples}
    return Meta(pattern=f"^({'|'.join(options)})$", extra=extra)


_FITTED = rf"fit-({'|'.join(GGUF_DTYPES)}|\d{{1,15}}(\.\d{{1,15}})?(bpw|[kmgt]i?b))"
_TARGETS = (
    *("model.pap", "model.gguf", "mmproj.gguf", "imatrix.gguf", "release", "mlx"),
    *("model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin", "ggml-model.bin"),
    *("bf16", "merged", "experts", "calibration", "vllm", "adapter.gguf"),
)

# `form` says how people may spell a value, and `expected` what a refusal asks for.
Location = Annotated[str, Meta(extra={"form": "location"})]  # an absolute path, or a hub id
File = Annotated[str, Meta(extra={"form": "path"})]  # an absolute path
Name = Annotated[str, Meta(extra={"form": "name"})]
Count = Annotated[int, Meta(ge=1, extra={"expected": "a whole number above 0"})]
Size = Annotated[int, Meta(ge=1, extra={"form": "size", "expected": "a size such as 5GiB"})]
Limit = Annotated[float, Meta(gt=0, le=1e6, extra={"expected": "a number such as 0.05"})]
Layer = Annotated[int, Meta(ge=0, extra={"expected": "layer numbers such as 0,3,10-20"})]
DType = Annotated[str, _word(GGUF_DTYPES, _FITTED, "fit-q4_k_m, fit-4.5bpw, fit-2.2GB")]
Device = Annotated[str, _word(("cpu", "cuda", "mps", "xpu"), r"(cuda|xpu):\d{1,3}", "cuda:1")]
Loss = Annotated[str, _word(LOSSES)]
TargetName = Annotated[str, _word(_TARGETS)]
Projection = Annotated[str, _word(("gate_proj", "up_proj", "down_proj"))]
ExpertLayout = Annotated[str, _word(("files", "buffers", "blobs"))]
PreTokenizer = Annotated[
    str, Meta(pattern=r"^[A-Za-z0-9_.-]+$(?!\n)", extra={"expected": "a name such as gpt-2"})
]
Patterns = Annotated[
    str, Meta(extra={"form": "patterns", "expected": "patterns with types, such as attn_v=q8_0"})
]
GroupSize = Literal[32, 64, 128]
_SOME = Meta(min_length=1)
_IN_ORDER = Meta(min_length=1, extra={"form": "ordered"})


@dataclass(frozen=True)
class Settings:
    """Those of one model."""

    source: Annotated[
        Location, _is("a checkpoint, LoRA adapter, GGUF or .pap file, or a hub id")
    ] = str(EXAMPLE)
    revision: Annotated[str, _is("the hub revision of source")] = "main"
    adapter: Annotated[Location | None, _is("a LoRA adapter to merge")] = None
    adapter_revision: Annotated[str, _is("the hub revision of adapter")] = "main"
    quantized: Annotated[Location | None, _is("the checkpoint that merged extends")] = None
    quantized_revision: Annotated[str, _is("the hub revision of quantized")] = "main"
    task: Annotated[
        Annotated[str, _word(("generate", "embed", "rerank"))] | None,
        _is("what a GGUF file is for: generate, embed or rerank"),
    ] = None
    accept: Annotated[tuple[Loss, ...], _is("named losses to build in spite of")] = ()

    dtype: Annotated[DType, _is("the type of the weights: f16, q8, q4_k_m, fit-4.5bpw...")] = "f16"
    context_length: Annotated[Count | None, _is("the context that the output declares")] = None
    model_name: Annotated[Name | None, _is("the name in a GGUF file and a release")] = None
    chat_template: Annotated[File | None, _is("a Jinja file, in place of the source's")] = None
    eos_token: Annotated[str | None, _is("the token that ends a turn")] = None
    gguf_pre_tokenizer: Annotated[
        PreTokenizer | None, _is("llama.cpp's name for the pre-tokenizer")
    ] = None
    pap_version: Annotated[
        str, _word(("auto", "1", "2")), _is("the version of .pap: auto, 1 or 2")
    ] = "auto"

    imatrix: Annotated[File | None, _is("an importance matrix from llama-imatrix")] = None
    calibration: Annotated[
        File | None, _is("text, JSONL or output/calibration, for a matrix and for fitted types")
    ] = None
    tensor_types: Annotated[
        Patterns | None, _is("PATTERN=TYPE for some tensors, or a file of them")
    ] = None
    device: Annotated[Device, _is("where statistics and quality are computed")] = "cpu"

    quants: Annotated[tuple[DType, ...], _IN_ORDER, _is("the types of a release")] = (
        "q8",
        "q6_k",
        "q5_k_m",
        "q4_k_m",
    )
    evaluation: Annotated[
        File | None, _is("the text on which a release's quality is measured, or none")
    ] = None
    max_kl: Annotated[Limit | None, _is("the most that a release's files may diverge")] = None
    card: Annotated[File | None, _is("a Markdown file that leads the model card")] = None
    system: Annotated[str | None, _is("the system prompt of a release's Modelfile")] = None
    max_file_size: Annotated[Size, _is("above which a release's file is split")] = 49_000_000_000

    scheme: Annotated[
        str,
        _word(("fp8_dynamic", "fp8_block", "w4a16", "nvfp4a16")),
        _is("for vllm: fp8_dynamic, fp8_block, w4a16 or nvfp4a16"),
    ] = "fp8_dynamic"
    mlx_bits: Annotated[Literal[2, 3, 4, 5, 6, 8, 16], _is("bits of a weight in mlx")] = 4
    mlx_group_size: Annotated[GroupSize, _is("weights that share a scale in mlx")] = 64
    mtp_prefix: Annotated[str | None, _is("the start of the names that merged adds")] = None
    max_shard_size: Annotated[Size, _is("the largest new shard of merged")] = 5 << 30
    expert_bits: Annotated[Literal[2, 3, 4, 5, 6, 8], _is("bits of a weight in experts")] = 4
    expert_group_size: Annotated[GroupSize, _is("weights that share a scale in experts")] = 64
    expert_layers: Annotated[
        Annotated[tuple[Layer, ...], _SOME] | None, _is("the layers that experts packs")
    ] = None
    expert_projections: Annotated[
        tuple[Projection, ...], _SOME, _is("the matrices that experts packs")
    ] = ("gate_proj", "up_proj", "down_proj")
    expert_layouts: Annotated[
        tuple[ExpertLayout, ...], _SOME, _is("of experts: some of files, buffers and blobs")
    ] = ("files", "buffers")

    targets: Annotated[
        tuple[TargetName, ...], _SOME, _is("what a run with no target, or a row, builds")
    ] = ("model.pap",)
    verify: Annotated[bool, _is("whether a sheet's rows are verified")] = True
    verify_memory: Annotated[Size | None, _is("the memory that verification may use")] = None
    cache_dir: Annotated[File, _is("the cache")] = DEFAULT_CACHE
    keep_parts: Annotated[bool, _is("whether the cache keeps what is encoded")] = True
    keep_source: Annotated[bool, _is("whether a hub source's shards stay on disk")] = True


@dataclass(frozen=True)
class Config(Settings):
    """Those of a run. A row of the sheet of models may hold any but models and output_dir."""

    output_dir: Annotated[File, _is("the folder of the targets")] = "output"
    models: Annotated[File, _is("the sheet of models")] = "config/models.tsv"
