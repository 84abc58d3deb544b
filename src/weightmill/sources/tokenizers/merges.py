"""A BPE's merges, read a few thousand at a time.

Parsed whole, the half million merges of a large tokenizer.json take more memory than a job may.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import parse_object
from weightmill.sources.tokenizers.declarations import read_limited

Merges = tuple[tuple[str, str], ...]

AT_ONCE = 4096
MOST_MERGES = 700_000  # With more, and the most tokens, a job would pass its bound on memory.
_GAP = rb"[ \t\r\n]*+"
_TEXT = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_MERGE = rb"(?:\[%s\]|%s)" % (_GAP.join([b"", _TEXT, b",", _TEXT, b""]), _TEXT)
_FIRST = re.compile(_GAP.join([b'"merges"', b":", rb"\[", _MERGE]))
_FURTHER = re.compile(rb"(?:%s,%s%s){1,%d}" % (_GAP, _GAP, _MERGE, AT_ONCE))


def read_with_lazy_merges(path: Path) -> dict[str, Any]:
    """A tokenizer.json, whose merges can be iterated once.

    The well-formed merges after the first are cut out of the text, which stays as valid as it was.
    """
    data = read_limited(path)
    firsts = list(islice(_FIRST.finditer(data), 2))
    if len(firsts) != 1:
        return parse_object(data, str(path))
    start = end = firsts[0].end()
    runs = []
    while run := _FURTHER.match(data, end):
        runs.append(slice(data.index(b",", end) + 1, run.end()))
        end = run.end()
    document = parse_object(data[:start] + data[end:], str(path))
    if "merges" in (model := document["model"]):
        first, *malformed = model["merges"]
        model["merges"] = chain([first], _parsed(data, runs), malformed)
    return document


def _parsed(data: bytes, runs: Iterable[slice]) -> Iterator[Any]:
    return chain.from_iterable(json.loads(b"[%s]" % data[run]) for run in runs)


def as_pairs(listed: Iterable[Any], own: Mapping[str, int]) -> Merges:
    """Each `"a b"` or `["a", "b"]` as a pair of the vocabulary's own strings, not of copies."""
    shared = dict(zip(own, own, strict=True))
    merges: list[tuple[str, str]] = []
    remaining = iter(listed)
    while batch := list(islice(remaining, AT_ONCE)):
        pairs = [pair if type(pair) is list else pair.split(" ") for pair in batch]
        try:
            merges += [(shared[first], shared[second]) for first, second in pairs]
        except (KeyError, ValueError):
            pair = next(pair for pair in pairs if len(pair) != 2 or not own.keys() >= set(pair))
            raise ValueError(f"the merge {pair!r:.80} is not a pair of its tokens") from None
        if len(merges) > MOST_MERGES:
            raise WeightmillError(f"The tokenizer has over {MOST_MERGES:,} merges, the limit.")
    return tuple(merges)


def unreachable(tokens: Iterable[str], merges: Merges) -> Iterator[str]:
    """Those that the merges do not make of their own letters: ignore_merges alone gives them."""
    ranks = dict(zip(reversed(merges), range(len(merges) - 1, -1, -1), strict=True))
    none = len(merges)
    for token in tokens:
        parts = list(token)
        found = [ranks.get(pair, none) for pair in pairwise(parts)]
        while found and (best := min(found)) != none:
            at = found.index(best)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
            del found[at]
            for near in range(max(at - 1, 0), min(at + 1, len(found))):
                found[near] = ranks.get((parts[near], parts[near + 1]), none)
        if found:
            yield token
