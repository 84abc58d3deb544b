"""What the real llama.cpp makes of a GGUF file, asked through its own programs."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.header import read_header
from weightmill.tensors.recipes.ggml import decode_blocks

TOKENIZE = "llama-tokenize"
EVALUATE = "llama-results"
_TIMEOUT_SECONDS = 3600
_LOG_LINES_SHOWN = 6


def tokenize(model: Path, text: str) -> list[int]:
    """The ids of a text, in which special tokens match.

    The program adds BOS if the file asks for it, and EOS only if the file asks for both.
    """
    printed = _run(TOKENIZE, model, ["--stdin", "--no-escape", "--ids"], text.encode())
    return list(json.loads(printed.splitlines()[-1]))


def evaluate(model: Path, text: str, threads: int = 1) -> tuple[list[int], Array]:
    """The ids that llama.cpp gives a text, and its logits after each: (len(ids), vocabulary).

    The program forgets to allow for padding in its results, and may abort unless the number of
    ids or the size of the vocabulary divides by 4.
    """
    # A token is at least a byte. The rest is for BOS, EOS and a space prefix.
    room = str(len(text.encode()) + 16)
    with tempfile.TemporaryDirectory(prefix="weightmill-") as folder:
        prompt, results = Path(folder, "prompt"), Path(folder, "results.gguf")
        prompt.write_bytes(text.encode())
        options = {
            "--binary-file": str(prompt),
            "--output": str(results),
            "--ctx-size": room,
            "--batch-size": room,
            "--threads": str(threads),
            "--device": "none",
            "--fit": "off",
            # Exact attention, so that what is measured is the file's error and not the runtime's.
            "--flash-attn": "off",
            "--cache-type-k": "f32",
            "--cache-type-v": "f32",
        }
        _run(EVALUATE, model, [word for pair in options.items() for word in pair], b"")
        arrays = {
            info.name: decode_blocks(
                info.name, str(results), info.offset, info.shape, info.encoding
            )
            for info in read_header(results).tensors
        }
        ids = arrays["tokens"].load().reshape(-1).tolist()
        return ids, arrays["logits"].load().reshape(len(ids), -1)


def _run(program: str, model: Path, arguments: list[str], stdin: bytes) -> bytes:
    found = shutil.which(program)
    if found is None:
        raise WeightmillError(
            f"{program} is not on PATH. Install llama.cpp, for example from conda-forge."
        )
    # These variables would override the file's own settings, or name another model to download.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("LLAMA_")}
    try:
        done = subprocess.run(
            [found, "--model", str(model.absolute()), *arguments],
            input=stdin,
            capture_output=True,
            env=environment,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise WeightmillError(f"{program} took over {_TIMEOUT_SECONDS} s on {model}.") from None
    if done.returncode != 0:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        causes = [line for line in lines if "error" in line.lower() or "ASSERT" in line]
        # llama.cpp logs from a thread that it does not wait for, so the cause may be lost.
        advice = f"It printed no cause. To see one, run llama-completion --model {model}"
        raise WeightmillError(
            f"{program} failed on {model} with status {done.returncode}:\n"
            + "\n".join(causes[:_LOG_LINES_SHOWN] or [advice])
        )
    return done.stdout
