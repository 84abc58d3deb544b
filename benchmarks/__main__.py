"""Measure weightmill beside the floor and its peers, and write the results."""

import argparse
import os
import shutil
from pathlib import Path

from benchmarks import report
from benchmarks.bench import HERE, Bench
from benchmarks.generated import embedding, fp8, scale, shards, sheet
from benchmarks.kernels import kernels
from benchmarks.published import edit, experts, families, granite, mlx, smollm2
from benchmarks.quantised import quants
from benchmarks.vllm import vllm

GROUPS = {
    group.__name__: group
    for group in (
        quants,
        granite,
        edit,
        mlx,
        vllm,
        experts,
        smollm2,
        families,
        fp8,
        embedding,
        scale,
        shards,
        sheet,
        kernels,
    )
}
HUB_GROUPS = ("quants", "granite", "edit", "mlx", "vllm", "experts", "smollm2", "families")


def _folder(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="groups:\n"
        + "\n".join(f"  {name:10} {run.__doc__}" for name, run in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", help="all by default; the others keep their results")
    parser.add_argument("--repeats", type=int, default=3, help="runs for each median (3)")
    parser.add_argument(
        "--slow-repeats", type=int, default=1, help="runs of a peer that takes minutes (1)"
    )
    parser.add_argument(
        "--scratch",
        type=_folder,
        default=HERE.parent / ".build/benchmarks",
        help="a folder of its own for checkpoints and outputs, with 40 GB free (.build/benchmarks)",
    )
    parser.add_argument("--llama-cpp", type=_folder, help="the folder of convert_hf_to_gguf.py")
    parser.add_argument("--out", type=_folder, help="where the results go (docs)")
    parser.add_argument(
        "--small",
        action="store_true",
        help="try the benchmarks on tiny checkpoints; the results go to the scratch folder",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}. The groups are {', '.join(GROUPS)}.")
    if min(args.repeats, args.slow_repeats) < 1:
        parser.error("--repeats and --slow-repeats must be at least 1.")
    if args.llama_cpp and not (args.llama_cpp / "convert_hf_to_gguf.py").is_file():
        parser.error(f"{args.llama_cpp} has no convert_hf_to_gguf.py. Name vendor/llama.cpp.")
    return args


def main() -> None:
    args = _arguments()
    out = args.out or (args.scratch if args.small else HERE.parent / "docs")
    chosen = args.groups or [name for name in GROUPS if not (args.small and name in HUB_GROUPS)]
    # A default profile of the user's would change our runs and the empty ones unequally.
    os.environ.pop("SNAKEMAKE_PROFILE", None)
    for name in chosen:
        print(name, flush=True)
        bench = Bench(args.scratch, args.repeats, args.small, args.llama_cpp, args.slow_repeats)
        bench.clear()
        rows = GROUPS[name](bench)
        shutil.rmtree(bench.folder)
        results = report.load(out) | {name: report.group_results(bench, rows)}
        report.save(out, {group: results[group] for group in GROUPS if group in results})
        print(report.targets_table(rows), flush=True)
    print(f"The results are in {out / 'benchmarks.md'}")


if __name__ == "__main__":
    main()
