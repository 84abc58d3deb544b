"""K-quants and the other types that llama-quantize makes from our GGUF file."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from weightmill.errors import WeightmillError
from weightmill.progress import Progress
from weightmill.store.atomic import replacing
from weightmill.store.blueprint import Cached
from weightmill.store.digests import digest_of
from weightmill.store.link import DamagedPart, Linker, sha256_of
from weightmill.store.parts import find_part, write_part
from weightmill.workflow.build import Build
from weightmill.workflow.receipts import WHOLE
from weightmill.workflow.staging import Linked

PROGRAM = "llama-quantize"
BUFFER_BYTES = 1 << 20
ERROR_LINES_SHOWN = 3


def program_files() -> list[Path]:
    """The program on PATH and the libraries that hold its quantisers. It prints no version."""
    found = shutil.which(PROGRAM)
    if found is None:
        return []
    program = Path(found).resolve()
    libraries = {
        library.resolve()
        for folder in (program.parent, program.parent.parent / "lib")
        for pattern in ("libllama*", "libggml-base*")
        for library in folder.glob(pattern)
    }
    return [program, *sorted(library for library in libraries if library.is_file())]


@dataclass(frozen=True)
class _FileContent:
    path: Path

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.path.stat().st_size,)

    def chunks(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            while chunk := file.read(BUFFER_BYTES):
                yield chunk


def quantize_gguf(build: Build, threads: int = 1) -> None:
    linked: Linked = build.load("linked")
    if linked.path is None:
        return
    files = program_files()
    if not files:
        raise WeightmillError(f"{PROGRAM} is not on PATH where this job runs. Install llama.cpp.")
    hasher = blake3()
    for file in files:
        hasher.update(file.read_bytes())
    dtype = build.request.settings.dtype
    key = digest_of(PROGRAM, hasher.hexdigest(), linked.files[WHOLE], dtype)
    path = linked.path.with_name(f"{linked.path.name}-{dtype}")
    with replacing(path) as temporary:
        sha256 = None if build.request.force else _from_cache(build, key, temporary)
        if sha256 is None:
            _run(files[0], linked.path, temporary, dtype, threads)
            sha256 = sha256_of(temporary)
            if build.request.settings.keep_parts:
                progress = Progress(f"{build.request.shown}: caching", temporary.stat().st_size)
                write_part(build.cache, key, [_FileContent(temporary)], lambda: None, progress)
    build.save("linked", Linked(path, {WHOLE: sha256}, tools={PROGRAM: hasher.hexdigest()}))
    linked.path.unlink()


def _from_cache(build: Build, key: str, path: Path) -> str | None:
    entry = find_part(build.cache, key)
    if entry is None:
        return None
    linker = Linker({0: entry}, Progress(f"{build.request.shown}: copying", entry.sizes[0]))
    try:
        return linker.link(path, [Cached(0, 0, entry.sizes[0])])
    except DamagedPart:
        return None


def _run(program: Path, source: Path, output: Path, dtype: str, threads: int) -> None:
    command = [str(program), str(source), str(output), dtype.upper(), str(threads)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0 or not os.path.isfile(output):
        said = "\n".join(result.stderr.strip().splitlines()[-ERROR_LINES_SHOWN:])
        raise WeightmillError(f"{PROGRAM} could not make {dtype}:\n{said}")
