"""The least that a build can do: start Snakemake, read the source, copy and hash the output.

Usage: floor.py SOURCE_FOLDER OUTPUT_BYTES SNAKEMAKE_COMMAND...
"""

import hashlib
import itertools
import os
import subprocess
import sys
from pathlib import Path


def read_all(source: Path) -> None:
    buffer = bytearray(1 << 20)
    for shard in source.glob("*.safetensors"):
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def copy(source: Path, size: int, out: Path) -> None:
    """The source's own bytes stand in for the output's: they are in the page cache already."""
    shards = itertools.cycle(sorted(source.glob("*.safetensors")))
    with out.open("wb", buffering=0) as writer:
        while size:
            with next(shards).open("rb", buffering=0) as reader:
                while size and (sent := os.sendfile(writer.fileno(), reader.fileno(), None, size)):
                    size -= sent


def main(source: str, size: str, *empty_run: str) -> None:
    subprocess.run(empty_run, check=True)
    read_all(Path(source))
    copy(Path(source), int(size), Path("copy"))
    with open("copy", "rb") as file:
        print(hashlib.file_digest(file, "sha256").hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
