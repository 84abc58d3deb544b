"""How far a quantised file is from the unquantised model, as llama.cpp runs the two."""

import math
import os
import struct
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from gguf import Keys

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError, warn
from weightmill.release.facts import Facts
from weightmill.runtime import llama_cpp
from weightmill.runtime.llama_quantize import read_calibration, run_program

PROGRAM = "llama-perplexity"
BUILT_IN = Path(__file__).with_name("evaluation.txt")
CHUNK_TOKENS, FEWEST_TOKENS = 512, 256
# The reference has two bytes for each word of the vocabulary, at half of the tokens.
MOST_CHUNKS = 64
PASSAGE_BYTES, FEWEST_PASSAGES, MOST_PASSAGES = 320, 2, 256
_MOST_CHARACTERS = 1 << 20  # more than fill those chunks
_LOGITS_HEADER = struct.Struct("<8siii")  # a magic word; a chunk's tokens; the vocabulary; chunks
_LEAST_LOG = -16  # llama.cpp's own divergence leaves out the words that are less likely

Figures = dict[str, float]  # NAME_se is the standard error of NAME


class _CutShort(WeightmillError):
    pass


def evaluation_text(path: str | None) -> str:
    return read_calibration(BUILT_IN if path is None else Path(path), "evaluation")


def write_reference(model: Path, facts: Facts, output: Path, threads: int) -> None:
    """What the unquantised model makes of the text."""
    if facts.task != "generate":
        with open(output, "wb") as file:
            np.save(file, _pooled(model, facts, threads))
        return
    tokens = len(llama_cpp.tokenize(model, _text(facts)))
    if tokens < FEWEST_TOKENS:
        raise _too_short(facts, f"{tokens} tokens, and at least {FEWEST_TOKENS} are needed")
    chunk = min(CHUNK_TOKENS, facts.context or CHUNK_TOKENS, tokens // 4 * 2)
    if tokens // chunk > MOST_CHUNKS and facts.evaluation:
        warn(f"Quality is measured on the first {MOST_CHUNKS * chunk:,} tokens of the text.")
    _predict(model, facts, output, chunk, threads)
    with open(output, "rb") as file:
        for _ in _predictions(file):  # The program does not notice a full disk.
            pass


def measure(model: Path, reference: Path, facts: Facts, threads: int) -> Figures:
    """`model` is the first piece of a split file."""
    if facts.task == "generate":
        return _divergence(model, reference, facts, threads)
    found, expected = (
        a.astype(np.float64) for a in (_pooled(model, facts, threads), np.load(reference))
    )
    if facts.task == "rerank":
        name, values = "score_error", np.abs(found - expected).mean(axis=1)
    else:
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        name, values = "cosine", (found * expected).sum(axis=1) / lengths
    return _finite(model, _mean(name, values) | {"count": len(values)})


def _text(facts: Facts) -> str:
    return evaluation_text(facts.evaluation)[:_MOST_CHARACTERS]


def _divergence(model: Path, reference: Path, facts: Facts, threads: int) -> Figures:
    """As `llama-perplexity --kl-divergence`, which on a busy machine exits before it has printed.

    The file's predictions come through a pipe, so they take no disk.
    """
    with open(reference, "rb") as file:
        chunk = _LOGITS_HEADER.unpack(file.read(_LOGITS_HEADER.size))[1]
    rows = []
    with (
        _piped(lambda pipe: _predict(model, facts, pipe, chunk, threads)) as piped,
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


def _predict(model: Path, facts: Facts, output: Path, chunk: int, threads: int) -> None:
    with tempfile.TemporaryDirectory(prefix="weightmill-") as folder:
        Path(folder, "text").write_bytes(_text(facts).encode())
        options = {
            "--model": model.absolute(),
            "--binary-file": Path(folder, "text"),
            "--save-all-logits": output.absolute(),
            "--chunks": MOST_CHUNKS,
            "--ctx-size": chunk,
            "--batch-size": chunk,  # The program holds the logits of a whole batch.
            "--threads": threads,
            "--fit": "off",
            # It cuts the text into chunks, and aborts on a model that wants EOS after each.
            "--override-kv": f"{Keys.Tokenizer.ADD_EOS}=bool:false",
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


def _pooled(model: Path, facts: Facts, threads: int) -> Array:
    # A token is at least a byte, and a reranker's query takes a quarter of a passage more.
    width = min(PASSAGE_BYTES, (facts.context or CHUNK_TOKENS) * 5 // 8)
    lines = textwrap.wrap(" ".join(_text(facts).split()), width)
    passages = [_cut(line, width) for line in lines[:MOST_PASSAGES]]
    if len(passages) < FEWEST_PASSAGES:
        raise _too_short(facts, f"under {FEWEST_PASSAGES} passages of {width} characters")
    if facts.task == "embed":
        return llama_cpp.embed(model, passages, threads)
    # Every other query is from its own passage, so that the scores are high as well as low.
    queries = (_cut(passages[n - n % 2], width // 4) for n in range(len(passages)))
    return llama_cpp.rank(model, list(zip(queries, passages, strict=True)), threads)


def _cut(text: str, most_bytes: int) -> str:
    return text.encode()[:most_bytes].decode(errors="ignore")


def _too_short(facts: Facts, has: str) -> WeightmillError:
    return WeightmillError(
        f"The evaluation text {facts.evaluation} is too short: it has {has}. Some thousands of "
        "tokens rank the types. Leave evaluation out to use the built-in text."
    )
