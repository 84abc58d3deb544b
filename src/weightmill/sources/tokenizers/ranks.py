"""Files that rank byte strings, tiktoken.model and tekken.json, as a tokenizer.json."""

import ast
import re
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import parse_object
from weightmill.sources.tokenizers import patterns
from weightmill.sources.tokenizers.byte_level import from_bytes
from weightmill.sources.tokenizers.declarations import Declarations, read_limited, read_text
from weightmill.sources.tokenizers.stages import byte_splitting

# Files up to version 7 do not list their special tokens.
_UNLISTED = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


_RESERVED = 256  # ids for special tokens, after those of tiktoken.model
LARGEST_CODE = 1 << 20


def tekken_pattern(path: Path) -> str:
    import msgspec

    class Config(msgspec.Struct):
        pattern: str

    class Tekken(msgspec.Struct):  # Its other fields are skipped, and take no memory.
        config: Config

    try:
        return msgspec.json.decode(read_text(path), type=Tekken).config.pattern
    except msgspec.DecodeError as error:
        raise WeightmillError(f"{path} is malformed: {error}. Download it again.") from None


def from_tekken(path: Path, rows: int) -> dict[str, Any]:
    """The special tokens take the ids before the ranked ones."""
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


def from_tiktoken(files: Mapping[str, Path], declared: Declarations, rows: int) -> dict[str, Any]:
    """As Moonshot's TikTokenTokenizer reads it. The special tokens follow the ranked ones."""
    pattern = _pattern_of(files, declared)
    lines = (line.split() for line in read_text(files["tiktoken.model"]).splitlines() if line)
    ids = {from_bytes(b64decode(token, validate=True)): int(rank) for token, rank in lines}
    names = {n: f"<|reserved_token_{n}|>" for n in range(len(ids), min(len(ids) + _RESERVED, rows))}
    return {
        "added_tokens": [
            {"id": number, "content": name, "special": True}
            for number, name in names.items()
            if number not in declared.added
        ],
        "pre_tokenizer": byte_splitting(pattern, prefix=False),
        "model": {"type": "BPE", "vocab": ids, "merges": _merges(ids), "ignore_merges": True},
    }


def _pattern_of(files: Mapping[str, Path], declared: Declarations) -> str:
    """The pattern lies in the tokenizer's code, which is parsed and never run."""
    codes = [path for name, path in files.items() if re.fullmatch(r"tokenization_\w+\.py", name)]
    for path in codes:
        with suppress(SyntaxError, MemoryError):
            for node in ast.walk(ast.parse(read_text(path)[:LARGEST_CODE])):
                match node:
                    case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                        return pattern
                    case ast.Assign(
                        [ast.Name("pat_str")],
                        ast.Call(ast.Attribute(ast.Constant(str(bar)), "join"), [choices]),
                    ):
                        return bar.join(ast.literal_eval(choices))
    if not codes and declared.tokenizer_class == "TikTokenTokenizer":
        return patterns.KIMI
    raise WeightmillError(
        f"{files['tiktoken.model']} does not say how text is split, and no tokenization_*.py "
        "beside it spells out a pat_str. Put the model's tokenizer.json there."
    )


def _merges(ids: Mapping[str, int]) -> Iterator[list[str]]:
    """Every way to make each token of two others, in the order of the tokens."""
    for token in sorted(ids, key=ids.__getitem__):
        cuts = [n for n in range(1, len(token)) if token[:n] in ids and token[n:] in ids]
        for cut in sorted(cuts, key=lambda n: ids[token[:n]]):
            yield [token[:cut], token[cut:]]
