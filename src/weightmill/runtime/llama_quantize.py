"""llama.cpp's llama-imatrix, and running that project's programs.

It writes the name of the file that it read into its result. So it runs in a folder of its own.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gguf import Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf import imatrix
from weightmill.formats.gguf.header import read_header
from weightmill.runtime.llama_cpp import tokenize
from weightmill.sources.checkpoints.files import reading
from weightmill.sources.texts import chat_in, model_text, records

IMATRIX = "llama-imatrix"
MOST_TEXT_BYTES = 64 << 20
_TEXT, _RESULT = "calibration.txt", "result.gguf"
_SURELY_LONG_ENOUGH = 1 << 17  # characters
_ERROR_LINES_SHOWN = 3


def program_files(program: str) -> list[Path]:
    """The program on PATH and the libraries that do its work. It prints no version."""
    found = shutil.which(program)
    if found is None:
        return []
    path = Path(found).resolve()
    libraries = {
        library.resolve()
        for folder in (path.parent, path.parent.parent / "lib")
        for pattern in ("libllama*", "libggml*")
        for library in folder.glob(pattern)
    }
    return [path, *sorted(library for library in libraries if library.is_file())]


def compute_imatrix(model: Path, text: Path, output: Path, threads: int) -> None:
    """Measure the inputs of the model's matrices over the text."""
    fields = read_header(model).fields
    content = model_text(text, "calibration", chat_in(fields))
    architecture = fields.get(Keys.General.ARCHITECTURE)
    context = Keys.LLM.CONTEXT_LENGTH.format(arch=architecture)
    if Keys.LLM.DECODER_START_TOKEN_ID.format(arch=architecture) in fields:
        raise WeightmillError(
            f"{IMATRIX} cannot run {architecture}, an encoder-decoder. Leave out calibration."
        )
    chunk = min(imatrix.USUAL_CHUNK_TOKENS, fields.get(context) or imatrix.USUAL_CHUNK_TOKENS)
    if len(content) < _SURELY_LONG_ENOUGH and (count := len(tokenize(model, content))) < 2 * chunk:
        raise WeightmillError(
            f"The calibration text {text} is too short: it has {count} tokens, and {IMATRIX} needs "
            f"{2 * chunk}. A good matrix takes some tens of thousands, of varied text."
        )
    options = {
        "--model": str(model.absolute()),
        "--file": _TEXT,
        "--output": _RESULT,
        "--ctx-size": str(chunk),
        "--batch-size": str(chunk),  # The program holds the logits of a whole batch.
        "--threads": str(threads),
        "--fit": "off",
        "--output-frequency": str(1 << 30),
        # It cuts the text into chunks, and aborts on a model that wants EOS after each.
        "--override-kv": f"{Keys.Tokenizer.ADD_EOS}=bool:false",
    }
    arguments = [
        "--no-ppl",
        "--parse-special",
        *(word for pair in options.items() for word in pair),
    ]
    if content != records(text, "calibration")[0].content:
        arguments.append("--no-escape")  # JSON has had its escapes read.
    with tempfile.TemporaryDirectory(prefix=f".{output.name:.64}-", dir=output.parent) as name:
        folder = Path(name)
        (folder / _TEXT).write_bytes(content.encode())
        run_program(IMATRIX, arguments, "compute the importance matrix", folder)
        matrix = imatrix.read_matrix(folder / _RESULT)
        _write_matrix(replace(matrix, dataset=imatrix.dataset_name(text.name)), folder / "named")
        os.replace(folder / "named", output)


def read_calibration(path: Path, role: str = "calibration") -> str:
    """The text, without a byte order mark and with plain line ends."""
    with reading(path) as (file, size):
        if size > MOST_TEXT_BYTES:
            raise WeightmillError(
                f"The {role} text {path} is over the limit of {MOST_TEXT_BYTES >> 20} MiB. "
                "A few hundred kilobytes are usual."
            )
        data = file.read()
    try:
        if b"\0" not in data:  # UTF-16 without a mark would pass for UTF-8.
            return data.decode("utf-8-sig").replace("\r\n", "\n")
        place = data.index(b"\0")
    except UnicodeDecodeError as error:
        place = error.start
    raise WeightmillError(
        f"The {role} text {path} is not UTF-8 text, at byte {place}. Save it as UTF-8."
    )


def _write_matrix(matrix: imatrix.Matrix, path: Path) -> None:
    with open(path, "wb") as file:
        for piece in imatrix.matrix_layout(matrix):
            file.write(piece if isinstance(piece, bytes) else piece.load().tobytes())


def run_program(
    program: str, arguments: Sequence[str], purpose: str, folder: Path | None = None
) -> None:
    """Given a folder, it runs there and must leave its result there."""
    found = shutil.which(program)
    if found is None:
        raise WeightmillError(
            f"{program} is needed to {purpose}, and is not on PATH where this job runs. Install "
            "llama.cpp, for example from conda-forge."
        )
    # These variables would override our arguments, or name another model to download.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("LLAMA_")}
    done = subprocess.run(
        [os.path.abspath(found), *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        cwd=folder,
        env=environment | {"GGML_NO_BACKTRACE": "1"},  # or a failed assertion starts a debugger
        check=False,
    )
    if done.returncode != 0 or (folder and not (folder / _RESULT).is_file()):
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        causes = [line for line in lines if re.search("error|failed|ASSERT|non-finite", line)]
        said = "\n".join((causes or lines)[-_ERROR_LINES_SHOWN:])
        raise WeightmillError(f"{program} could not {purpose} (status {done.returncode}):\n{said}")
