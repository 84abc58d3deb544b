"""Files that hold only tokens, as the tokenizer.json that their class would make of them."""

from pathlib import Path
from typing import Any

from weightmill.errors import warn
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.tokenizers import patterns
from weightmill.sources.tokenizers.declarations import Declarations, read_text
from weightmill.sources.tokenizers.stages import Stage, byte_splitting

_SPLITS = {"Qwen2Tokenizer": patterns.QWEN2, "Qwen3_5Tokenizer": patterns.QWEN35}
_COMPOSING = (*_SPLITS, "GPTNeoXTokenizer")


def from_vocab_and_merges(vocab: Path, merges: Path, declared: Declarations) -> dict[str, Any]:
    name = declared.tokenizer_class
    name = name if name in (*_COMPOSING, "RobertaTokenizer") else "GPT2Tokenizer"
    warn(
        f"vocab.json and merges.txt do not name a pre-tokenizer, so the default of {name} is "
        "used. If the model was trained with another, put its tokenizer.json beside them."
    )
    lines = read_text(merges).split("\n")
    if lines[0].startswith("#version"):
        del lines[0]
    ids, prefix = read_json(vocab), bool(declared.options.get("add_prefix_space"))
    frames = name == "RobertaTokenizer"
    return {
        "normalizer": {"type": "NFC"} if name in _COMPOSING else None,
        "pre_tokenizer": byte_splitting(_SPLITS.get(name), prefix),
        "post_processor": cls_and_sep("Roberta", ids, declared) if frames else None,
        "model": {"type": "BPE", "vocab": ids, "merges": list(filter(None, lines))},
    }


def from_vocab_txt(vocab: Path, declared: Declarations) -> dict[str, Any]:
    lines = read_text(vocab).removesuffix("\n").split("\n")
    ids, options = {token: number for number, token in enumerate(lines)}, declared.options
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents"),
            "lowercase": options.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": cls_and_sep("Bert", ids, declared),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": declared.roles.get("unk", "[UNK]"),
            "continuing_subword_prefix": "##",
            "vocab": ids,
        },
    }


def cls_and_sep(manner: str, ids: dict[str, int], declared: Declarations) -> Stage:
    """The post-processor of Bert, or of Roberta, which doubles the separator within a pair."""
    usual = {"cls": "[CLS]", "sep": "[SEP]"} if manner == "Bert" else {"cls": "<s>", "sep": "</s>"}
    names = {role: declared.roles.get(role, name) for role, name in usual.items()}
    return {"type": f"{manner}Processing"} | {r: [name, ids[name]] for r, name in names.items()}
