"""Runs llama.cpp's programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import reading

MOST_TEXT_BYTES = 64 << 20
_RESULT = "result.gguf"
_ERROR_LINES_SHOWN = 3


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
