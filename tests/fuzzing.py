"""Seeded fuzzing of a file parser, in a process of its own under a memory cap.

    outcome = fuzz("weightmill.sources.checkpoints.safetensors:read_header", sample)

Each damaged copy of the sample must parse or raise WeightmillError. Any other exception, a crash,
a hang, or an allocation beyond the cap fails the test, and the copy that did it is kept.
"""

import importlib
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from weightmill.errors import WeightmillError

HANG_SECONDS = 20  # of processor time, so that a busy machine fails nothing

EDGES = [0, 1, 2, 31, 127, 128, 255, 256, 65535, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63, -1]
WORDS = [
    *(str(number) for number in [*EDGES, 10**30, -(2**40)]),
    *["1.5", "1e999", "NaN", "null", "true", "[]", "{}", '""', "[[1]]", '{"a":1}', "9" * 5000],
    *['"\\ud800"', '"\\u0000"', '"../x"', '"/x"', '"' + "n" * 5000 + '"', "[" * 5000],
    "[" * 500 + "]" * 500,
]
TOKEN = re.compile(rb'"[^"]*"|-?\d+(\.\d+)?|\[[^\[\]]*\]|\{[^{}]*\}')


def fuzz(reader, sample, *, runs=1000, seed=0, span=None, mutate=None, beside=(), spare_mb=256):
    """Call `reader` ("module:function", given a path) on damaged copies of the file `sample`.

    span: damage only the first so many bytes, apart from truncation.
    mutate: "module:function" from (bytes, Random) to bytes, in place of `damage`.
    beside: files that are copied, unharmed, next to the damaged one.
    spare_mb: the memory that the reader may take beyond what the sound sample needs.

    Returns a Counter of "parsed" and "refused".
    """
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    for path in (*beside, sample):
        shutil.copyfile(path, folder / path.name)
    case = folder / sample.name
    job = json.dumps([reader, str(case), runs, seed, span, mutate, spare_mb])
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.run(
        [sys.executable, __file__, job],
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, **threads, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert child.returncode == 0, f"{reader} exits {child.returncode} on {case}:\n{child.stderr}"
    shutil.rmtree(folder)
    return Counter(json.loads(child.stdout.splitlines()[-1]))


def damage(data, rng, span=None):
    """One to three faults of the kinds that break parsers."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        reach = min(len(data), span or len(data))
        if not reach:
            break
        # Counts and lengths gather at the start of a file.
        at = rng.randrange(min(reach, rng.choice([64, 1024, reach, reach])))
        kind = rng.randrange(8)
        if kind == 0:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 1:
            del data[rng.choice([at, rng.randrange(len(data))]) :]
        elif kind == 2:
            del data[at : at + rng.randint(1, 16)]
        elif kind == 3:
            start = rng.randrange(reach)
            data[at:at] = data[start : start + rng.randint(1, 64)]
        elif kind in (4, 5):
            width = rng.choice([1, 4, 4, 8])
            at -= at % rng.choice([1, 4])
            data[at : at + width] = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
        elif token := TOKEN.search(data, at, reach):
            data[token.start() : token.end()] = rng.choice(WORDS).encode()
    return bytes(data)


def damage_safetensors(data, rng):
    """Damage the JSON and mend its length, so that most cases get past the first check."""
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.2:
        return damage(data, rng, end)
    header = damage(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


def _function(spec):
    module, name = spec.split(":")
    return getattr(importlib.import_module(module), name)


def _run(reader, case, runs, seed, span, mutate, spare_mb):
    read, case, rng = _function(reader), Path(case), random.Random(seed)
    mutate = _function(mutate) if mutate else lambda data, rng: damage(data, rng, span)
    sample = case.read_bytes()
    read(case)  # the sample must be sound; this also loads what the reader imports lazily

    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + (spare_mb << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcome = Counter()
    for _ in range(runs):
        case.write_bytes(mutate(sample, rng))
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            read(case)
            outcome["parsed"] += 1
        except WeightmillError:
            outcome["refused"] += 1
    print(json.dumps(outcome))


if __name__ == "__main__":
    _run(*json.loads(sys.argv[1]))
