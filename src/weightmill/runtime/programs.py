"""Runs llama.cpp's programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from weightmill.errors import WeightmillError

_RESULT = "result.gguf"
_ERROR_LINES_SHOWN = 3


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
