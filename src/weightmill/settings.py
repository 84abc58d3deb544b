"""The settings of one model, after validation. config/config.schema.yaml documents them."""

from dataclasses import dataclass
from pathlib import Path

EXAMPLE = Path(__file__).parent / "example"
NO_NAME = "none"  # as `model_name`: write no general.name, even for a hub source


@dataclass(frozen=True)
class Settings:
    source: str  # an absolute path, or a hub id
    cache_dir: str
    revision: str = "main"
    dtype: str = "f16"  # f32, f16, bf16, q8, q4_0, or a mix such as q4_k_m
    pap_version: str = "auto"  # auto, 1 or 2
    context_length: int | None = None  # lowers the context that the source declares
    gguf_pre_tokenizer: str | None = None  # llama.cpp's name, in place of the recognised one
    imatrix: str | None = None  # the absolute path of an importance matrix
    calibration: str | None = None  # that of a text, from which the matrix is built
    tensor_types: str | None = None  # PATTERN=TYPE, with commas or spaces between several
    task: str | None = None  # generate, embed or rerank; None to detect it
    model_name: str | None = None
    quants: tuple[str, ...] = ("q8", "q6_k", "q5_k_m", "q4_k_m")
    evaluation: str | None = None  # the absolute path of the text on which quality is measured
    max_file_size: int = 49_000_000_000  # above which a release's file is split
    mlx_bits: int = 4
    mlx_group_size: int = 64
    quantized: str | None = None
    quantized_revision: str = "main"
    mtp_prefix: str | None = None
    max_shard_size: int = 5 << 30
    expert_bits: int = 4
    expert_group_size: int = 64
    expert_layers: tuple[int, ...] | None = None
    expert_projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    expert_layouts: tuple[str, ...] = ("files", "buffers")  # and "blobs"
    adapter: str | None = None
    adapter_revision: str = "main"
    accept: tuple[str, ...] = ()  # names of `LOSSES`
    scheme: str = "fp8_dynamic"
    max_kl: float | None = None
    card: str | None = None  # the absolute path of a Markdown file
    chat_template: str | None = None  # that of a Jinja file
    eos_token: str | None = None
    system: str | None = None
    device: str = "cpu"
    keep_source: bool = True
    keep_parts: bool = True
    verify_memory: int | None = None  # bytes that verification may use; by default what is free
    targets: tuple[str, ...] = ("model.pap",)  # what a run with no target, or a sheet's row, builds
    verify: bool = True  # whether the sheet's summary verifies them
