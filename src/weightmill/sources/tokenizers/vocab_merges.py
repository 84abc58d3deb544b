"""vocab.json and merges.txt, as the tokenizer.json that their class would make of them."""

from pathlib import Path
from typing import Any

from weightmill.errors import warn
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.tokenizers.declarations import Declarations, read_text
from weightmill.sources.tokenizers.stages import joined

QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def as_definition(vocab: Path, merges: Path, declared: Declarations) -> dict[str, Any]:
    qwen = declared.tokenizer_class == "Qwen2Tokenizer"
    warn(
        "vocab.json and merges.txt do not name a pre-tokenizer, so the default of "
        f"{'Qwen2Tokenizer' if qwen else 'GPT2Tokenizer'} is used. If the model was trained with "
        "another, put its tokenizer.json beside them."
    )
    lines = read_text(merges).split("\n")
    if lines[0].startswith("#version"):
        del lines[0]
    split = {
        "type": "Split",
        "pattern": {"Regex": QWEN2_SPLIT},
        "behavior": "Isolated",
        "invert": False,
    }
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": bool(declared.options.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": not qwen,
    }
    return {
        "normalizer": {"type": "NFC"} if qwen else None,
        "pre_tokenizer": joined("pre_tokenizer", [split, to_bytes] if qwen else [to_bytes]),
        "model": {"type": "BPE", "vocab": read_json(vocab), "merges": list(filter(None, lines))},
    }
