"""Fitted files beside `llama-quantize --imatrix`, at no greater size and with the same calibration.

    python -m benchmarks.fitted ibm-granite/granite-4.0-350m --sizes q4_k_m q3_k_m \\
        --calibration calibration.txt --evaluation evaluation.txt --work work

llama.cpp's programs come from PATH, but files are timed in .tools/current. Each step keeps its
result in the work folder and is not run again. The model's figures are added to the JSON, and all
that it holds are plotted.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

STOPWATCH = Path(__file__).with_name("stopwatch.py")
DOCS = Path(__file__).parent.parent / "docs"
# conda-forge's build has only SSE3, and generates ten times slower than one for the processor.
COMPLETION = str(DOCS.parent / ".tools/current/llama-completion")
CHUNK = ("--ctx-size", 512, "--batch-size", 512, "--fit", "off")
PROMPT, GENERATED = 256, 96  # the tokens that are timed
SIDES = {
    "named": ("llama-quantize --imatrix", "#9aa4ad"),
    "fitted": ("weightmill, fitted", "#1a6fb5"),
}


@dataclass(frozen=True)
class Work:
    folder: Path
    source: str
    threads: int

    def run(self, step: str, *command: object) -> dict[str, float]:
        """The command's CPU seconds and its peak memory. Its output is in STEP.log."""
        record, log = self.folder / f"{step}.json", self.folder / f"{step}.log"
        if not record.exists():
            print(step, file=sys.stderr)
            line = [sys.executable, str(STOPWATCH), *map(str, command)]
            with open(log, "wb") as file:
                done = subprocess.run(line, stdout=subprocess.PIPE, stderr=file, cwd=self.folder)
            if done.returncode:
                sys.exit(f"{step} failed. See {log}.")
            record.write_bytes(done.stdout)
        cost = json.loads(record.read_bytes())
        return {key: round(cost[key], 2) for key in ("cpu", "memory")}

    def build(self, step: str, target: str, *settings: str) -> dict[str, float]:
        """Into a folder that has the step's name."""
        command = (sys.executable, "-m", "weightmill", "build", f"{step}/{target}")
        given = (f"source={self.source}", f"output_dir={step}", f"cache_dir={step}-cache")
        return self.run(step, *command, "--cores", self.threads, "--config", *given, *settings)

    def llama(self, step: str, program: str, model: str, *options: object) -> dict[str, float]:
        return self.run(step, program, "--model", model, "--threads", self.threads, *options)

    def judge(self, step: str, model: str) -> dict[str, float]:
        base = ("--kl-divergence", "--kl-divergence-base", "reference.logits")
        self.llama(f"{step}-divergence", "llama-perplexity", model, *CHUNK, *base)
        said = (self.folder / f"{step}-divergence.log").read_text()
        [(mean, error)] = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", said)
        return {
            "bytes": (self.folder / model).stat().st_size,
            "divergence": float(mean),
            "divergence_se": float(error),
            **self.speeds(step, model),
        }

    def speeds(self, step: str, model: str) -> dict[str, float]:
        """Tokens for a CPU second beyond loading, which other work on the machine moves little."""

        def seconds(name: str, prompt: int, generated: int) -> float:
            counts = ("--prompt", " the" * prompt, "--n-predict", generated, "--ignore-eos")
            plain = ("--no-conversation", "--no-warmup", "--temp", 0, *CHUNK)
            return self.llama(f"{step}-{name}", COMPLETION, model, *counts, *plain)["cpu"]

        loading = seconds("loading", 1, 1)
        prompt = PROMPT / (seconds("prompt", 1 + PROMPT, 1) - loading)
        generation = GENERATED / (seconds("generation", 1, 1 + GENERATED) - loading)
        return {
            "prompt_tokens_a_second": round(prompt),
            "generated_tokens_a_second": round(generation),
        }


def measure(
    work: Work, sizes: Sequence[str], calibration: Path, evaluation: Path
) -> dict[str, Any]:
    exact, matrix = "exact/model.gguf", "imatrix.gguf"
    work.build("exact", "model.gguf", "dtype=bf16")
    text = ("--file", evaluation, "--no-escape", "--save-all-logits", "reference.logits")
    work.llama("reference", "llama-perplexity", exact, *CHUNK, *text)
    text = ("--file", calibration, "--no-escape", "--parse-special", "--no-ppl")
    figures: dict[str, Any] = {
        "imatrix": work.llama("imatrix", "llama-imatrix", exact, *CHUNK, *text, "-o", matrix),
        "statistics": work.build("statistics", "calibration", f"calibration={calibration}"),
        "sizes": {},
    }
    statistics = f"calibration={work.folder / 'statistics/calibration'}"
    for size in sizes:
        quantize = (
            "llama-quantize",
            "--imatrix",
            matrix,
            exact,
            f"{size}.gguf",
            size,
            work.threads,
        )
        named = work.run(size, *quantize) | work.judge(size, f"{size}.gguf")
        fitted = work.build(f"fit-{size}", "model.gguf", f"dtype=fit-{size}", statistics)
        fitted |= work.judge(f"fit-{size}", f"fit-{size}/model.gguf")
        if fitted["bytes"] > named["bytes"]:
            sys.exit(f"fit-{size} is larger than {size}, so the two cannot be compared.")
        ratio = round(fitted["divergence"] / named["divergence"], 3)
        figures["sizes"][size] = {"ratio": ratio, "named": named, "fitted": fitted}
        print(f"{work.source} {size}: {ratio} of llama-quantize's divergence")
    return figures


def plot(results: dict[str, Any], path: Path) -> None:
    """Each pair as a share of llama-quantize's divergence, since models differ tenfold in that."""
    pairs = [
        (f"{model}\n{size.upper()}'s size, {pair['named']['bytes'] / 1e6:.0f} MB", pair)
        for model, figures in results.items()
        for size, pair in figures["sizes"].items()
    ]
    figure = Figure(figsize=(7.6, 1.2 + 0.62 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    for shift, (side, (label, colour)) in zip((-0.19, 0.19), SIDES.items(), strict=True):
        values = [pair[side]["divergence"] for _, pair in pairs]
        shares = [1 if side == "named" else pair["ratio"] for _, pair in pairs]
        places = [number + shift for number in range(len(pairs))]
        bars = axes.barh(places, shares, 0.36, color=colour, label=label)
        texts = [f"{value:.3f}" for value in values]
        if side == "fitted":
            texts = [f"{text}  ({share:.0%})" for text, share in zip(texts, shares, strict=True)]
        axes.bar_label(bars, texts, padding=4, fontsize=9)
    axes.set_yticks(range(len(pairs)), [label for label, _ in pairs], fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xticks([])
    axes.set_xlabel("KL divergence from the source, at no greater size. Lower is better.")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "weightmill"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--sizes", nargs="+", default=["q4_k_m"], help="named types")
    parser.add_argument("--calibration", type=Path, required=True, help="a plain text")
    parser.add_argument("--evaluation", type=Path, required=True, help="one on other subjects")
    parser.add_argument(
        "--work", type=Path, required=True, help="one folder for each pair of texts"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, default=DOCS / "fitting.json")
    parser.add_argument("--plot", type=Path, default=DOCS / "fitting.svg")
    args = parser.parse_args()
    source = str(Path(args.model).absolute()) if Path(args.model).exists() else args.model
    work = Work(args.work.absolute() / Path(source).name, source, args.threads)
    work.folder.mkdir(parents=True, exist_ok=True)
    figures = measure(work, args.sizes, args.calibration.absolute(), args.evaluation.absolute())
    results = json.loads(args.json.read_bytes()) if args.json.exists() else {}
    results[work.folder.name] = figures
    args.json.write_text(json.dumps(results, indent=1) + "\n")
    plot(results, args.plot)


if __name__ == "__main__":
    main()
