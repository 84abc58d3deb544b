"""The canonical JSON of version 2 of .pap: sorted keys, no spaces, and UTF-8 left unescaped."""

import io
import json
from collections.abc import Iterator
from typing import Any

# Encoded whole, a tokenizer with half a million merges takes more memory than a job may.
ITEMS_AT_ONCE = 4096

_encode = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
).encode


def canonical_json(value: Any) -> bytes:
    text = io.BytesIO()
    text.writelines(map(str.encode, _pieces(value)))
    return text.getvalue()


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and 0 < len(value) <= ITEMS_AT_ONCE:
        for number, key in enumerate(sorted(value)):
            yield f"{',' if number else '{'}{_encode(key)}:"
            yield from _pieces(value[key])
        yield "}"
    elif isinstance(value, dict | list | tuple) and len(value) > ITEMS_AT_ONCE:
        items = sorted(value) if isinstance(value, dict) else value
        for start in range(0, len(items), ITEMS_AT_ONCE):
            run = items[start : start + ITEMS_AT_ONCE]
            text = _encode({key: value[key] for key in run} if isinstance(value, dict) else run)
            yield ("," if start else text[0]) + text[1:-1]
        yield text[-1]
    else:
        yield _encode(value)
