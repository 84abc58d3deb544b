"""What the real llama.cpp makes of a GGUF file, asked through its own programs."""

import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValue, GGUFValueType, Keys

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.architectures import rules_of
from weightmill.formats.gguf.header import pack_fields, pack_preamble, read_header
from weightmill.tensors.recipes.ggml import decode_blocks

TOKENIZE = "llama-tokenize"
EVALUATE = "llama-results"
EMBED = "llama-embedding"
COMPLETE = "llama-completion"
_TIMEOUT_SECONDS = 3600
_LOG_LINES_SHOWN = 6
_BETWEEN_TEXTS, _INSIDE_PAIRS = "<#text#>", "<#pair#>"
_TEMPLATE_TOKENS = 256  # room for a reranker's template around each pair
_FEWEST_ATTEMPTS, _RETRYING_SECONDS = 5, 20
_FEWEST_ROWS = 3  # of vectors, so that a damaged one is outvoted
_NUMBER = re.compile(rb"-?(\d+\.\d+|nan|inf)")
_BATCH_STEP = 256  # a current llama-embedding aborts unless its batch is a multiple of this
# Exact attention, so that what is measured is the file's error and not the runtime's.
_EXACT = {
    "--device": "none",
    "--fit": "off",
    "--flash-attn": "off",
    "--cache-type-k": "f32",
    "--cache-type-v": "f32",
}
_UNKNOWN = re.compile(r"unknown (model architecture|pre-tokenizer type|tokenizer): '(.*?)'")
_FIELDS = {
    "model architecture": "general.architecture",
    "pre-tokenizer type": "tokenizer.ggml.pre",
    "tokenizer": "tokenizer.ggml.model",
}


class Unknown(WeightmillError):
    """This llama.cpp does not know the value of a file's field, as a newer one may."""

    def __init__(self, what: str, value: str) -> None:
        super().__init__(f"The llama.cpp on PATH does not know the {what} {value!r:.80}.")
        self.key = _FIELDS[what]


def has_graph(architecture: str) -> bool:
    """Whether the llama.cpp on PATH has all of it. It prints no version, so it gets a header."""
    name = rules_of(architecture).complete_by or architecture
    field = {Keys.General.ARCHITECTURE: GGUFValue(name, GGUFValueType.STRING)}
    with tempfile.NamedTemporaryFile(prefix="weightmill-", buffering=0) as file:
        file.write(pack_preamble(0, 1) + pack_fields(field) + bytes(GGUF_DEFAULT_ALIGNMENT))
        try:
            tokenize(Path(file.name), "")
        except Unknown as unknown:
            return bool(unknown.key != Keys.General.ARCHITECTURE)
        except WeightmillError:  # It misses the other fields, or is not there.
            pass
    return shutil.which(TOKENIZE) is not None


def tokenize(model: Path, text: str, framed: bool = True) -> list[int]:
    """The ids of a text, in which special tokens match.

    The program adds BOS if the file asks for it, and EOS only if the file asks for both. With
    `framed` false it adds neither, which suits a text that a chat template has rendered.
    """
    arguments = ["--stdin", "--no-escape", "--ids", *([] if framed else ["--no-bos"])]
    return list(json.loads(_run(TOKENIZE, model, arguments, text.encode()).splitlines()[-1]))


def evaluate(
    model: Path, text: str, threads: int = 1, lora: Path | None = None, flags: Sequence[str] = ()
) -> tuple[list[int], Array]:
    """The ids that llama.cpp gives a text, and its logits after each: (len(ids), vocabulary).

    The program matches no control token in the text. It forgets to allow for padding in its
    results, and may abort unless the number of ids or the size of the vocabulary divides by 4.
    """
    with _prompted(text, _room(text), threads) as (folder, arguments):
        results = folder / "results.gguf"
        if lora is not None:  # by a link, since the program splits this argument at commas
            (folder / "lora").symlink_to(lora.absolute())
            arguments += ["--lora", str(folder / "lora")]
        _run(EVALUATE, model, [*arguments, *flags, "--output", str(results)])
        arrays = {
            info.name: decode_blocks(
                info.name, str(results), info.offset, info.shape, info.encoding
            )
            for info in read_header(results).tensors
        }
        ids = arrays["tokens"].load().reshape(-1).tolist()
        return ids, arrays["logits"].load().reshape(len(ids), -1)


def embed(model: Path, texts: Sequence[str], threads: int = 1) -> Array:
    """A vector for each text, pooled as the file says and not normalised: (len(texts), width)."""
    return _pooled(model, texts, max(map(_room, texts)), threads)


def rank(model: Path, pairs: Sequence[tuple[str, str]], threads: int = 1) -> Array:
    """A reranker's scores for each query and document: (len(pairs), labels).

    They are logits, except that a language model's are the probabilities of "yes" and "no".
    """
    texts = [_INSIDE_PAIRS.join(pair) for pair in pairs]
    return _pooled(model, texts, max(map(_room, texts)) + _TEMPLATE_TOKENS, threads)


def complete(model: Path, text: str, count: int, threads: int = 1) -> list[int]:
    """The ids that the decoder was given: its prompt, then up to `count` greedy choices.

    The prompt of an encoder-decoder is its one start token, and the text goes to the encoder. A
    choice that ends the text is left out.
    """
    with _prompted(text, _room(text) + count + 1, threads) as (folder, arguments):
        # The program prints only text. Its session file starts with a magic number, a version,
        # and the ids after their count. The last choice is never given to the decoder.
        session = folder / "session"
        options = {"--predict": count + 1, "--temp": 0, "--samplers": "temperature"}
        flags = ["--prompt-cache-all", "--no-conversation", "--no-warmup"]
        _run(COMPLETE, model, [*arguments, *_words(options | {"--prompt-cache": session}), *flags])
        if not session.exists():
            raise WeightmillError(f"{COMPLETE} generated nothing with {model}.")
        (length,) = np.fromfile(session, "<u4", 1, offset=8)
        return list(np.fromfile(session, "<i4", length, offset=12).tolist())


def _pooled(model: Path, texts: Sequence[str], room: int, threads: int) -> Array:
    options = {
        "--embd-separator": _BETWEEN_TEXTS,
        "--cls-separator": _INSIDE_PAIRS,
        "--embd-normalize": -1,
        "--embd-output-format": "raw",
    }
    room += -room % _BATCH_STEP

    def first_rows(asked: Sequence[str]) -> list[list[bytes]]:
        with _prompted(_BETWEEN_TEXTS.join(asked), room, threads) as (_, arguments):
            for _attempt in _attempts():
                printed = _run(EMBED, model, [*arguments, *_words(options), "--no-warmup"])
                if len(rows := _sound_rows(printed)) > len(asked):
                    raise WeightmillError(f"{EMBED} pooled no text: the file names no pooling.")
                if rows:
                    return rows
        raise WeightmillError(f"{EMBED} printed no vector with {model}.")

    vectors: list[list[bytes]] = []
    while left := texts[len(vectors) :]:
        vectors += first_rows([*left, *[left[0]] * (_FEWEST_ROWS - len(left))])
    return np.array(vectors[: len(texts)], np.float32)


def _sound_rows(printed: bytes) -> list[list[bytes]]:
    """The numbers are logged. The program's exit cuts them short, and may print one twice."""
    rows = [line.split() for line in printed.split(b"\n")[:-1] if line]
    if len(rows) < _FEWEST_ROWS:
        return []
    width = statistics.mode(map(len, rows))
    return list(takewhile(lambda row: len(row) == width and all(map(_NUMBER.fullmatch, row)), rows))


def _attempts() -> Iterator[int]:
    """llama.cpp logs from a thread that it does not wait for. A busy machine loses most lines."""
    number, end = 0, time.monotonic() + _RETRYING_SECONDS
    while number < _FEWEST_ATTEMPTS or time.monotonic() < end:
        yield (number := number + 1)


def _room(text: str) -> int:
    """A token is at least a byte. The rest is for BOS, EOS and a space prefix."""
    return len(text.encode()) + 16


@contextmanager
def _prompted(text: str, room: int, threads: int) -> Iterator[tuple[Path, list[str]]]:
    """A scratch folder, and the arguments that run a model on the text with `room` tokens."""
    with tempfile.TemporaryDirectory(prefix="weightmill-") as folder:
        prompt = Path(folder, "prompt")
        prompt.write_bytes(text.encode())
        options = {"--binary-file": prompt, "--ctx-size": room, "--batch-size": room}
        yield Path(folder), [*_words(options | {"--threads": threads} | _EXACT), "--no-escape"]


def _words(options: Mapping[str, object]) -> list[str]:
    return [str(word) for pair in options.items() for word in pair]


def _run(program: str, model: Path, arguments: list[str], stdin: bytes = b"") -> bytes:
    for _attempt in _attempts():  # until a failure has printed its cause
        done = _started(program, model, arguments, stdin)
        if done.returncode == 0:
            return done.stdout
        log = done.stderr.decode(errors="replace")
        if unknown := _UNKNOWN.search(log):
            raise Unknown(*unknown.groups())
        causes = [line for line in log.splitlines() if "error" in line.lower() or "ASSERT" in line]
        if causes or done.returncode < 0:
            break
    advice = f"It printed no cause. To see one, run llama-completion --model {model}"
    raise WeightmillError(
        f"{program} failed on {model} with status {done.returncode}:\n"
        + "\n".join(causes[:_LOG_LINES_SHOWN] or [advice])
    )


def _started(
    program: str, model: Path, arguments: list[str], stdin: bytes
) -> subprocess.CompletedProcess[bytes]:
    found = shutil.which(program)
    if found is None:
        raise WeightmillError(
            f"{program} is not on PATH. Install llama.cpp, for example from conda-forge."
        )
    # These variables would override the file's own settings, or name another model to download.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("LLAMA_")}
    try:
        return subprocess.run(
            [found, "--model", str(model.absolute()), *arguments],
            input=stdin,
            capture_output=True,
            # On a failed assertion ggml would start a debugger, whose output buries the cause.
            env=environment | {"GGML_NO_BACKTRACE": "1"},
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise WeightmillError(f"{program} took over {_TIMEOUT_SECONDS} s on {model}.") from None
