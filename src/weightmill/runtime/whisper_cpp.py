"""Transcription by whisper.cpp itself."""

import os
import shutil
import subprocess
from pathlib import Path

from weightmill.errors import WeightmillError

PROGRAM = "whisper-cli"
LINES_SHOWN = 5


def transcribe(model: Path, wav: Path, language: str = "en", threads: int = 1) -> str:
    """What the model hears, decoded greedily, as one line."""
    if (program := shutil.which(PROGRAM)) is None:
        raise WeightmillError(
            f"{PROGRAM} is not on PATH. It comes with conda-forge's whisper.cpp package."
        )
    command = [
        program,
        *("--model", str(model.absolute()), "--file", str(wav.absolute())),
        *("--language", language, "--threads", str(threads)),
        *("--beam-size", "1", "--best-of", "1", "--no-fallback"),
        *("--no-timestamps", "--no-prints", "--no-gpu"),
    ]
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        # On a failed assertion ggml would start a debugger, whose output buries the cause.
        env={**os.environ, "GGML_NO_BACKTRACE": "1"},
    )
    # It exits with 0 when it cannot read the audio.
    if done.returncode != 0 or "error:" in done.stderr:
        said = "\n".join(done.stderr.strip().splitlines()[-LINES_SHOWN:])
        raise WeightmillError(
            f"{PROGRAM} could not transcribe {wav} with {model} (status {done.returncode}):\n{said}"
        )
    return " ".join(done.stdout.split())
