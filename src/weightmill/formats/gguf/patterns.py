"""The `tensor_types` setting: patterns of tensors' names, each with a type."""

import json
import re
import subprocess
import sys
from functools import cache
from typing import NamedTuple

from weightmill.errors import WeightmillError
from weightmill.gguf_types import ENCODINGS

MOST_SECONDS = 1  # of processor time, for one pattern on all names
# A comma before the "=" belongs to the pattern, as in blk\.[0-9]{1,2}\.ffn_down=q6_k.
_ITEM = re.compile(r"[^\s,][^\s=]*(?:=[^\s,]*)?")
# A search cannot be stopped from another thread, so it runs in a process that a timer ends.
_SEARCH = """
import json, re, signal, sys
patterns, names, seconds = json.load(sys.stdin)
for pattern in patterns:
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    print(json.dumps(list(filter(re.compile(pattern, re.IGNORECASE).search, names))), flush=True)
"""


class Override(NamedTuple):
    """The encoding of the tensors in whose names the pattern is found, whatever the case."""

    pattern: str
    encoding: str


def overrides(tensor_types: str | None) -> list[Override]:
    return [_override(item) for item in _ITEM.findall(tensor_types or "")]


@cache
def matches(tensor_types: str | None, names: tuple[str, ...]) -> list[tuple[Override, list[str]]]:
    """Each item, with the names that it matches."""
    items = overrides(tensor_types)
    if not items:
        return []
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _SEARCH],
        input=json.dumps([[item.pattern for item in items], names, MOST_SECONDS]),
        capture_output=True,
        text=True,
        check=False,
    )
    lines = done.stdout.splitlines()
    if len(lines) < len(items):
        raise WeightmillError(
            f"The pattern {items[len(lines)].pattern:.200} in tensor_types takes too long: over "
            f"{MOST_SECONDS} second for the tensors' names. Write it with no repetition inside "
            "another, as (.*)* has."
        )
    return list(zip(items, map(json.loads, lines), strict=True))


def _override(item: str) -> Override:
    pattern, _, encoding = item.partition("=")
    if not pattern or not encoding:
        raise WeightmillError(
            f"tensor_types holds {item}, which is not PATTERN=TYPE. Write, for example, "
            "tensor_types=attn_v=q8_0,ffn_down=q6_k."
        )
    if encoding.lower() not in ENCODINGS:
        raise WeightmillError(
            f"tensor_types holds {item}, and {encoding} is not the type of a tensor. Choose one of "
            f"{', '.join(ENCODINGS)}."
        )
    try:
        re.compile(pattern, re.IGNORECASE)
    except (re.error, RecursionError, OverflowError) as error:
        raise WeightmillError(
            f"tensor_types holds {pattern}, which is not a regular expression: {error}."
        ) from None
    return Override(pattern, encoding.lower())
