"""Mistral's tekken.json, as the tokenizer.json that gives its ids.

The file ranks byte strings, as tiktoken does, and the special tokens take the ids before them.
"""

from base64 import b64decode
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightmill.sources.checkpoints.files import parse_object
from weightmill.sources.tokenizers.byte_level import from_bytes
from weightmill.sources.tokenizers.declarations import read_limited
from weightmill.sources.tokenizers.stages import byte_splitting

# Files up to version 7 do not list their special tokens.
_UNLISTED = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def from_tekken(path: Path, rows: int) -> dict[str, Any]:
    document = parse_object(read_limited(path), str(path))
    config = document["config"]
    names = dict(enumerate(_UNLISTED.split()))
    if document.get("special_tokens") is not None:
        names = {entry["rank"]: entry["token_str"] for entry in document["special_tokens"]}
    first = config.get("default_num_special_tokens") or len(names)
    if not max(names, default=-1) < first <= rows:
        raise ValueError(f"it reserves {first} ids for {len(names)} special tokens, in {rows} rows")
    # Files list more tokens than the model uses.
    size = config.get("default_vocab_size") or first + len(document["vocab"])
    ids = {
        from_bytes(b64decode(entry["token_bytes"], validate=True)): first + entry["rank"]
        for entry in document["vocab"]
        if first + entry["rank"] < size
    }
    for name in names.values():
        ids.pop(name, None)  # The special token of that name always matches first.
    return {
        "added_tokens": [
            {"id": number, "content": names.get(number, f"<SPECIAL_{number}>"), "special": True}
            for number in range(first)
        ],
        "pre_tokenizer": byte_splitting(config["pattern"], prefix=False),
        "model": {"type": "BPE", "vocab": ids, "merges": _merges(ids), "ignore_merges": True},
    }


def _merges(ids: Mapping[str, int]) -> Iterator[list[str]]:
    """Every way to make each token of two others, in the order of the tokens."""
    for token in sorted(ids, key=ids.__getitem__):
        cuts = [n for n in range(1, len(token)) if token[:n] in ids and token[n:] in ids]
        for cut in sorted(cuts, key=lambda n: ids[token[:n]]):
            yield [token[:cut], token[cut:]]
