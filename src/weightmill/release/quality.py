"""How far a quantised file is from the unquantised model, as llama.cpp runs the two."""

import json
import math
import os
import struct
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import Keys

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.layout import Batch
from weightmill.measuring import Job, Measurement, Needs
from weightmill.release.controls import respelt_model, respelt_text
from weightmill.release.devices import PROGRAM, device_options
from weightmill.runtime import llama_cpp
from weightmill.runtime.programs import run_program

BUILT_IN = Path(__file__).with_name("evaluation.txt")
CHUNK_TOKENS, FEWEST_TOKENS = 512, 256
# The reference has two bytes for each word of the vocabulary, at half of the tokens.
MOST_CHUNKS = 64
MOST_CHARACTERS = 1 << 19  # more than fill those chunks
PASSAGE_BYTES, FEWEST_PASSAGES, MOST_PASSAGES = 320, 2, 256
_LOGITS_HEADER = struct.Struct("<8siii")  # a magic word; a chunk's tokens; the vocabulary; chunks
_LEAST_LOG = -16  # llama.cpp's own divergence leaves out the words that are less likely
_PREDICTIONS, _FIGURES = "predictions", "figures.json"
_CODE = ("release/controls.py", "release/devices.py")

Figures = dict[str, float]  # NAME_se is the standard error of NAME


class _CutShort(WeightmillError):
    pass


@dataclass(frozen=True)
class Trial:
    """What each model is run on."""

    task: str
    text: str
    controls: tuple[tuple[str, int], ...]  # the control tokens in the text, with their ids
    context: int
    device: str


@dataclass(frozen=True, eq=False)
class Reference(Measurement):
    """What the unquantised model makes of the text."""

    rule = "measure_reference"
    model: Batch
    trial: Trial
    memory: int

    @property
    def needs(self) -> Needs:
        return _needs(self.trial, self.memory)

    def run(self, job: Job) -> None:
        model, trial = _prepared(job, self.model, self.trial)
        write_reference(model, trial, job.folder / _PREDICTIONS, job.threads)


@dataclass(frozen=True, eq=False)
class Quality(Measurement):
    rule = "measure_quality"
    model: Batch
    reference: Reference

    @property
    def needs(self) -> Needs:
        return _needs(self.reference.trial, self.reference.memory)

    def run(self, job: Job) -> None:
        model, trial = _prepared(job, self.model, self.reference.trial)
        figures = measure(model, job.path(self.reference) / _PREDICTIONS, trial, job.threads)
        (job.folder / _FIGURES).write_text(json.dumps(figures))


def read_figures(folder: Path) -> Figures:
    return dict(json.loads((folder / _FIGURES).read_bytes()))


def _needs(trial: Trial, memory: int) -> Needs:
    return Needs(programs=(PROGRAM,), code=_CODE, memory=memory, gpus=int(trial.device != "cpu"))


def _prepared(job: Job, batch: Batch, trial: Trial) -> tuple[Path, Trial]:
    """The first piece of the model, by which llama.cpp finds the others, and its text."""
    pieces = [job.path(batch) / name for name in sorted(batch.files)]
    if not trial.controls:
        return pieces[0], trial
    text = respelt_text(trial.text, trial.controls)
    return respelt_model(pieces, trial.controls, job.scratch), replace(trial, text=text)


def write_reference(model: Path, trial: Trial, output: Path, threads: int) -> None:
    if trial.task != "generate":
        with open(output, "wb") as file:
            np.save(file, _pooled(model, trial, threads))
        return
    tokens = len(llama_cpp.tokenize(model, trial.text))
    if tokens < FEWEST_TOKENS:
        raise _too_short(f"{tokens} tokens, and at least {FEWEST_TOKENS} are needed")
    chunk = min(CHUNK_TOKENS, trial.context or CHUNK_TOKENS, tokens // 4 * 2)
    _predict(model, trial, output, chunk, threads)
    with open(output, "rb") as file:
        for _ in _predictions(file):  # The program does not notice a full disk.
            pass


def measure(model: Path, reference: Path, trial: Trial, threads: int) -> Figures:
    if trial.task == "generate":
        return _divergence(model, reference, trial, threads)
    found, expected = (
        a.astype(np.float64) for a in (_pooled(model, trial, threads), np.load(reference))
    )
    if trial.task == "rerank":
        figures = _mean("score_error", np.abs(found - expected).mean(axis=1))
        figures["score_spread"] = expected.std(axis=0).mean()
    else:
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        figures = _mean("cosine", (found * expected).sum(axis=1) / lengths)
    return _finite(model, figures | {"count": len(found)})


def check_length(trial: Trial) -> None:
    """What can be refused before any work: a token is at least a byte."""
    if trial.task != "generate":
        _passages(trial)
    elif (size := len(trial.text.encode())) < FEWEST_TOKENS:
        raise _too_short(f"{size} bytes, and at least {FEWEST_TOKENS} tokens are needed")


def _divergence(model: Path, reference: Path, trial: Trial, threads: int) -> Figures:
    """As `llama-perplexity --kl-divergence`, which on a busy machine exits before it has printed.

    The file's predictions come through a pipe, so they take no disk.
    """
    with open(reference, "rb") as file:
        chunk = _LOGITS_HEADER.unpack(file.read(_LOGITS_HEADER.size))[1]
    rows = []
    with (
        _piped(lambda pipe: _predict(model, trial, pipe, chunk, threads)) as piped,
        open(reference, "rb") as file,
    ):
        for (token, ours), (wanted, base) in zip(
            _predictions(piped), _predictions(file), strict=False
        ):
            if token != wanted:
                raise WeightmillError(
                    f"{model.name} tokenises otherwise than the unquantised model."
                )
            likely = np.flatnonzero(base > _LEAST_LOG)
            divergence = (np.exp(base[likely]) * (base - ours)[likely]).sum(dtype=np.float64)
            rows.append((divergence, ours.argmax() == base.argmax(), -ours[token], -base[token]))
    divergences, agreements, losses, base_losses = np.array(rows, np.float64).T
    loss = _mean("loss", losses)
    figures = _mean("kl_divergence", divergences) | _mean("top1_agreement", agreements)
    figures["perplexity"] = np.exp(loss["loss"])
    figures["perplexity_se"] = figures["perplexity"] * loss["loss_se"]
    figures |= {"reference_perplexity": np.exp(base_losses.mean()), "count": len(rows)}
    figures = _finite(model, figures | {"chunk": chunk})
    # Predictions are rounded to 16 bits, which can take a nearly exact file below zero.
    return figures | {"kl_divergence": max(0.0, figures["kl_divergence"])}


def _mean(name: str, values: Array) -> Figures:
    return {name: values.mean(), f"{name}_se": values.std(ddof=1) / math.sqrt(len(values))}


def _finite(model: Path, figures: Mapping[str, float]) -> Figures:
    if not all(map(math.isfinite, figures.values())):
        raise WeightmillError(
            f"In llama.cpp, {model.name} or the unquantised model computes NaN or infinity, so it "
            "is not fit to release. Build model.gguf.verify.json at that dtype to see which."
        )
    return {name: float(value) for name, value in figures.items()}


def _predict(model: Path, trial: Trial, output: Path, chunk: int, threads: int) -> None:
    # The program cuts the text into chunks, and aborts on a model that wants EOS after each.
    overrides = [f"{Keys.Tokenizer.ADD_EOS}=bool:false"]
    if trial.controls:  # For some names of models, it looks up tokens by their spelling.
        overrides.append(f"{Keys.General.NAME}=str:model")
    with tempfile.TemporaryDirectory(prefix="weightmill-") as folder:
        Path(folder, "text").write_bytes(trial.text.encode())
        options = {
            "--model": model.absolute(),
            "--binary-file": Path(folder, "text"),
            "--save-all-logits": output.absolute(),
            "--chunks": MOST_CHUNKS,
            "--ctx-size": chunk,
            "--batch-size": chunk,  # The program holds the logits of a whole batch.
            "--threads": threads,
            "--fit": "off",
            "--override-kv": ",".join(overrides),
            **device_options(trial.device),
        }
        words = [str(word) for pair in options.items() for word in pair]
        run_program(PROGRAM, [*words, "--no-warmup", "--no-escape"], f"run {model.name}")


@contextmanager
def _piped(write: Callable[[Path], None]) -> Iterator[BinaryIO]:
    """What `write` puts in the file that it is given, while it runs."""
    with tempfile.TemporaryDirectory(prefix="weightmill-") as folder, ThreadPoolExecutor(1) as pool:
        os.mkfifo(pipe := Path(folder, "pipe"))
        descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        # Without a writer of our own, the pipe would end before the program has opened it.
        held = os.open(pipe, os.O_WRONLY)
        writing = pool.submit(write, pipe)
        writing.add_done_callback(lambda _: os.close(held))
        with open(descriptor, "rb") as file:
            try:
                yield file
            except _CutShort:
                writing.result()  # Its failure is the cause.
                raise
        writing.result()


def _predictions(file: BinaryIO) -> Iterator[tuple[int, Array]]:
    """Each scored token, and the log-probability that was given to each word in its place."""

    def read(count: int) -> bytes:
        if len(data := file.read(count)) < count:
            raise _CutShort(f"{PROGRAM} did not write all its predictions. Is the disk full?")
        return data

    _, chunk, words, chunks = _LOGITS_HEADER.unpack(read(_LOGITS_HEADER.size))
    tokens = np.frombuffer(read(4 * chunk * chunks), "<i4").reshape(chunks, chunk)
    for token in tokens[:, chunk // 2 + 1 :].ravel().tolist():  # The first half is only context.
        row = read(8 + 2 * (words + words % 2))
        step, least = np.frombuffer(row, "<f4", 2)
        yield token, step * np.frombuffer(row, "<u2", words, offset=8) + least


def _passages(trial: Trial) -> tuple[list[str], int]:
    """With the bytes that each may have. A reranker's query takes a quarter of that more."""
    width = min(PASSAGE_BYTES, (trial.context or CHUNK_TOKENS) * 5 // 8)
    lines = textwrap.wrap(" ".join(trial.text.split()), width)
    if len(lines) < FEWEST_PASSAGES:
        raise _too_short(f"under {FEWEST_PASSAGES} passages of {width} characters")
    return [_cut(line, width) for line in lines[:MOST_PASSAGES]], width


def _pooled(model: Path, trial: Trial, threads: int) -> Array:
    passages, width = _passages(trial)
    if trial.task == "embed":
        return llama_cpp.embed(model, passages, threads)
    # Every other query is from its own passage, so that the scores are high as well as low.
    queries = (_cut(passages[n - n % 2], width // 4) for n in range(len(passages)))
    return llama_cpp.rank(model, list(zip(queries, passages, strict=True)), threads)


def _cut(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore")


def _too_short(has: str) -> WeightmillError:
    return WeightmillError(
        f"The evaluation text is too short: it has {has}. Some thousands of "
        "tokens rank the types. Leave evaluation out to use the built-in text."
    )
