"""What the C extension is built from. setup.py runs this file before NumPy is installed."""

import os
from hashlib import sha256
from pathlib import Path

# A contracted multiply-add rounds once where the twin rounds twice. The two -fno options after it
# change no value: they let the compiler vectorise loops that select between results.
FLAGS = [
    "-std=c11",
    "-O3",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
    "-g0",
]


def source_digest(folder: Path) -> str:
    digest = sha256(" ".join(FLAGS).encode())
    for name in sorted(os.listdir(folder)):
        if name.endswith((".c", ".h")) and not name.startswith("."):
            digest.update(name.encode() + sha256((folder / name).read_bytes()).digest())
    return digest.hexdigest()
