"""Builds of generated checkpoints: large tensors, large models and many tensors."""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks.bench import Bench, workflow
from benchmarks.models import DEEPSEEK_V3, FEW_TENSORS, LLAMA, TINY_TENSORS, Config, deepseek, llama
from benchmarks.rows import Row, disk_rows, floor_row, idle_row, memory_row
from benchmarks.shards import Shapes, checkpoint
from weightmill.settings import EXAMPLE

SHARDS = 163


def _generate(
    bench: Bench, name: str, shapes: Callable[[Config], Shapes], config: Config, shards: int
) -> Path:
    if bench.small:
        name = f"{name}-small"
        config = config | {key: value for key, value in TINY_TENSORS.items() if key in config}
        config |= {"num_key_value_heads": 2} if shapes is llama else {"n_routed_experts": 8}
        shards = min(shards, 5)
    return checkpoint(bench.scratch / name, config, shapes(config), shards)


def fp8(bench: Bench) -> list[Row]:
    """4.4 GB with DeepSeek-V3's tensor shapes, to output/bf16, merged and experts."""
    config = DEEPSEEK_V3 | FEW_TENSORS
    source = _generate(bench, "deepseek", deepseek, config, 5)
    # The merge only copies these shards, so tiny ones leave the MTP layer as the work.
    stripped = config | TINY_TENSORS | {"num_nextn_predict_layers": 0}
    quantized = _generate(bench, "deepseek-quantized", deepseek, stripped, 2)
    name, merged, experts = (f"DeepSeek shapes to {each}" for each in ("bf16", "merged", "experts"))
    lean = f"{name}, keep_parts=false"
    for _ in range(bench.repeats):
        size = bench.build(name, source, "bf16")
        bench.floor(f"{name}, floor", source, size)
        bench.build(lean, source, "bf16", keep_parts=False)
        bench.build(merged, source, "merged", quantized=quantized, mtp_prefix="model.layers.2.")
        bench.build(experts, source, "experts")
    return [
        floor_row(bench, name, 1.5),
        memory_row(bench, "DeepSeek shapes", name, lean, merged, experts),
        *disk_rows(bench, name, size),
    ]


def embedding(bench: Bench) -> list[Row]:
    """A 129280 x 7168 embedding and output matrix, quantised and transposed."""
    wide = {key: DEEPSEEK_V3[key] for key in ("vocab_size", "hidden_size", "tie_word_embeddings")}
    source = _generate(bench, "llama-wide", llama, LLAMA | wide | {"num_hidden_layers": 1}, 2)
    name = "129280 x 7168 embedding to q8 .pap"
    for _ in range(bench.repeats):
        bench.build(name, source, "model.pap", dtype="q8")
    return [memory_row(bench, name, name)]


def scale(bench: Bench) -> list[Row]:
    """A model of 1 GB against one of 10 GB."""
    small, large = "1 GB to q8 .pap", "10 GB to q8 .pap"
    sources = {
        small: _generate(bench, "llama-1gb", llama, LLAMA, 1),
        large: _generate(bench, "llama-10gb", llama, LLAMA | {"num_hidden_layers": 113}, 3),
    }
    for _ in range(bench.repeats):
        for name, source in sources.items():
            bench.build(name, source, "model.pap", dtype="q8")
    bench.idle(large, workflow(sources[large], "model.pap", dtype="q8"))
    bench.build(k_quant := "10 GB to q4_k_m", sources[large], "model.gguf", dtype="q4_k_m")
    return [
        Row(large, bench.median(large), bench.median(small), "1 GB", "s", 11),
        idle_row(bench, large, 1.3),
        *(memory_row(bench, name, name) for name in (*sources, k_quant)),
    ]


def _with_a_late_fault(config: Config) -> Shapes:
    """The last scale fits no dialect, which shows only when every header has been read."""
    shapes = deepseek(config)
    last = [name for name in shapes if name.endswith("_scale_inv")][-1]
    return shapes | {last: ("F32", (3, 5))}


def shards(bench: Bench) -> list[Row]:
    """DeepSeek-V3's 163 shards and 90,000 tensors, all tiny: planning, refusing, nothing to do."""
    config = DEEPSEEK_V3 | TINY_TENSORS
    source = _generate(bench, "deepseek-tiny", deepseek, config, SHARDS)
    faulty = _generate(bench, "deepseek-faulty", _with_a_late_fault, config, SHARDS)
    rows = []
    for target in ("bf16", "experts"):
        name = f"{SHARDS} shards to {target}"
        for _ in range(bench.repeats):
            bench.build(name, source, target)
        bench.idle(name, workflow(source, target))
        rows += [
            Row(f"{name}, planned", bench.median(name, "planned"), 15, "the limit", "s", 1),
            idle_row(bench, name, 1.3),
            memory_row(bench, name, name),
        ]
    name = f"{SHARDS} shards, refused"
    for _ in range(bench.repeats):
        bench.clear()
        bench.run(name, workflow(faulty, "bf16"), re.escape("down_proj.weight"), fails=True)
    return [*rows, Row(name, bench.median(name), 3, "the limit", "s", 1)]


def sheet(bench: Bench) -> list[Row]:
    """Sheets of 20 and of 200 copies of the embedded example, in two types, in processor time."""
    counts = (2, 20) if bench.small else (20, 200)
    for count in counts:
        bench.clear()
        rows = [f"row-{number}\t{('f16', 'q8')[number % 2]}\n" for number in range(count)]
        (bench.folder / "config").mkdir()
        (bench.folder / "config/models.tsv").write_text("".join(["name\tdtype\n", *rows]))
        command = workflow(EXAMPLE, "summary.tsv", verify=False)
        bench.run(f"{count} rows", command, f"{count} outputs listed")
    few, many = (bench.median(f"{count} rows", "cpu") for count in counts)
    return [
        Row(f"A sheet of {counts[1]} rows, processor time", many, few, f"{counts[0]} rows", "s", 10)
    ]
