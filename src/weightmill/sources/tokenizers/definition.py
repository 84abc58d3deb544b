"""A tokenizer.json as a vocabulary, with the file itself in a canonical spelling."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

from weightmill.errors import WeightmillError
from weightmill.sources.tokenizers.byte_level import from_bytes
from weightmill.sources.tokenizers.declarations import Declarations, added_token, as_text
from weightmill.sources.tokenizers.merges import Merges, as_pairs
from weightmill.sources.tokenizers.spelling import SPACE
from weightmill.sources.tokenizers.stages import (
    BYTE_DECODER,
    framing,
    respelled,
    separator,
    steps,
    template,
)
from weightmill.sources.tokenizers.table import Table, tabulate
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

_LARGEST_SCORE = 3.4e38
_KINDS: Mapping[str, Literal["piece_bpe", "unigram", "wordpiece"]] = {
    "BPE": "piece_bpe",
    "Unigram": "unigram",
    "WordPiece": "wordpiece",
}


def from_definition(
    document: Mapping[str, Any], declared: Declarations, rows: int, file: str
) -> Vocabulary:
    model = document["model"]
    method = _model_type(model, file)
    unigram = method == "Unigram"
    stages = respelled(document)
    byte_level = method == "BPE" and any(
        step["type"] == "ByteLevel"
        for stage in ("normalizer", "pre_tokenizer")
        for step in steps(stages, stage)
    )
    own = model["vocab"]
    if unigram:
        own = {piece: number for number, (piece, _) in enumerate(own)}
    added = {entry["id"]: added_token(entry) for entry in document.get("added_tokens") or []}
    merges = as_pairs(model["merges"], own) if method == "BPE" else ()
    if method == "BPE" and not byte_level and SPACE not in own and from_bytes(b" ") in own:
        raise WeightmillError(
            f"{file} has the tokens of a byte-level BPE and the steps of a SentencePiece one, so "
            "it loses every space. transformers 5 saves that when tokenizer_class names "
            "LlamaTokenizer by mistake. Copy tokenizer.json from the base model."
        )
    table = tabulate(own, added, declared, rows, file)
    "".join(table.tokens).encode()  # JSON can spell half of a surrogate pair.

    if unigram:
        canonical = _unigram_model(model)
        scores = [score for _, score in canonical["vocab"]] + [0.0] * (rows - len(model["vocab"]))
        unknown = canonical["unk_id"]
    else:
        canonical = _bpe_model(model, table, merges) if method == "BPE" else _words(model, table)
        scores = _scores_by_rank(merges, own, rows)
        unknown = None if canonical["unk_token"] is None else own.get(canonical["unk_token"])
    if not byte_level:
        fallback = canonical.get("byte_fallback", False)
        _mark_fallbacks(table, table.special.get("unk", unknown), fallback)

    before, after = _framing(stages, declared, table)
    special = dict(table.special)
    for role, side in (("bos", before), ("eos", after)):
        if len(side) == 1:
            special.setdefault(role, side[0])
    between = separator(stages)
    if len(after) == 1 and between in (after * 2, after if method == "WordPiece" else None):
        special.setdefault("sep", after[0])
    prefix, prefix_after_special = _space_prefix(stages)
    return Vocabulary(
        kind="byte_bpe" if byte_level else _KINDS[method],
        tokens=table.tokens,
        types=tuple(table.types),
        scores=tuple(scores),
        merges=merges,
        definition={
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": _added_tokens(table, normalizes=stages["normalizer"] is not None),
            "normalizer": stages["normalizer"],
            "pre_tokenizer": stages["pre_tokenizer"],
            "post_processor": template(before, after, table.tokens),
            "decoder": BYTE_DECODER if byte_level else stages["decoder"],
            "model": canonical,
        },
        sentencepiece=None,
        special=special,
        stop_ids=table.stop_ids,
        add_bos=before == [special.get("bos")],
        add_eos=after == [special.get("eos")],
        add_space_prefix=prefix,
        chat_templates=declared.chat_templates,
        named_tokens=table.named,
        space_after_special=prefix_after_special,
        separator=tuple(between),
        sampling=declared.sampling,
    )


def _model_type(model: Mapping[str, Any], file: str) -> str:
    # Files from before 2021 name no type.
    signs = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece"}
    found = str(model.get("type") or next((signs[k] for k in signs if k in model), "WordLevel"))
    if found == "BPE" and (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    ):
        found = "BPE with word markers"
    if found not in _KINDS:
        raise WeightmillError(
            f"{file} holds a {found} tokenizer. Supported are byte-level BPE, WordPiece, and BPE "
            "and Unigram in the manner of SentencePiece."
        )
    return found


def _scores_by_rank(merges: Merges, own: Mapping[str, int], rows: int) -> list[float]:
    """Minus one more than the rank of the first merge that makes a token. Others come last."""
    scores = [-1.0 - len(merges)] * rows
    try:
        for score, token in enumerate(map("".join, reversed(merges)), -len(merges)):
            scores[own[token]] = float(score)
    except KeyError as error:
        raise ValueError(f"a merge makes a token that it does not have, {error!s:.80}") from None
    return scores


def _bpe_model(model: Mapping[str, Any], table: Table, merges: Merges) -> dict[str, Any]:
    unknown = None if model.get("unk_token") is None else as_text(model["unk_token"])
    return {
        "type": "BPE",
        "dropout": None,
        "unk_token": unknown,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": unknown is not None and bool(model.get("fuse_unk")),
        "byte_fallback": bool(model.get("byte_fallback")),
        "ignore_merges": bool(model.get("ignore_merges")),
        # Added tokens are listed here too, or the library would close gaps between their ids.
        "vocab": table.ids,
        "merges": merges,
    }


def _words(model: Mapping[str, Any], table: Table) -> dict[str, Any]:
    unknown, longest = as_text(model["unk_token"]), model.get("max_input_chars_per_word", 100)
    if unknown not in table.ids:
        raise ValueError(f"its unk_token {unknown!r:.40} is not among its tokens")
    if type(longest) is not int or not 0 < longest < 1 << 32:
        raise ValueError(f"its max_input_chars_per_word is {longest!r:.40}")
    return {
        "type": "WordPiece",
        "unk_token": unknown,
        "continuing_subword_prefix": as_text(model.get("continuing_subword_prefix", "##")),
        "max_input_chars_per_word": longest,
        "vocab": table.ids,
    }


def _unigram_model(model: Mapping[str, Any]) -> dict[str, Any]:
    unknown = model.get("unk_id")
    if unknown is not None and (type(unknown) is not int or not 0 <= unknown < len(model["vocab"])):
        raise ValueError(f"its unk_id {unknown!r:.40} is no token's")
    if not all(abs(score) < _LARGEST_SCORE for _, score in model["vocab"]):
        raise ValueError("a score is not a finite float32")
    return {
        "type": "Unigram",
        "unk_id": unknown,
        "vocab": [[piece, float(score)] for piece, score in model["vocab"]],
        "byte_fallback": bool(model.get("byte_fallback")),
    }


def _mark_fallbacks(table: Table, unknown: int | None, byte_fallback: bool) -> None:
    if unknown is not None:
        table.types[unknown] = TokenType.UNKNOWN
        table.special.setdefault("unk", unknown)
    for byte in range(256 if byte_fallback else 0):
        if (number := table.ids.get(f"<0x{byte:02X}>")) is not None:
            table.types[number] = TokenType.BYTE


def _framing(
    stages: Mapping[str, Any], declared: Declarations, table: Table
) -> tuple[list[int], list[int]]:
    before, after = framing(stages)
    for role, side in (("bos", before), ("eos", after)):
        if declared.options.get(f"add_{role}_token") and role in table.special and not side:
            side.append(table.special[role])
    for number in (*before, *after, *separator(stages)):
        if number >= len(table.tokens):
            raise ValueError(f"its post-processor adds id {number}, which is no token's")
    return before, after


def _added_tokens(table: Table, *, normalizes: bool) -> list[dict[str, Any]]:
    entries = [{"id": number, **asdict(token)} for number, token in table.added.items()]
    for entry in entries:
        if entry["special"] and not normalizes:
            entry["normalized"] = False
    return entries


def _space_prefix(stages: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether a space is put before the text, and whether also after each special token."""
    for step in (*steps(stages, "normalizer"), *steps(stages, "pre_tokenizer")):
        if step["type"] == "Metaspace" and step["prepend_scheme"] != "never":
            return True, step["prepend_scheme"] == "always"
        if step.get("prepend") in (SPACE, " ") or step.get("add_prefix_space"):
            return True, True
    return False, False
