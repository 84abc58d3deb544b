"""The stages of a tokenizer.json around its model, each in one spelling."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from weightmill.sources.tokenizers.library import JsonTokenizer

Stage = dict[str, Any]

_MEMBERS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
STAGES = tuple(_MEMBERS)
_BYTE_LEVEL = "add_prefix_space trim_offsets use_regex"
_METASPACE = "replacement prepend_scheme split"
# The options of each type of step that has any.
_OPTIONS = {
    "normalizer": {
        "BertNormalizer": "clean_text handle_chinese_chars strip_accents lowercase",
        "Precompiled": "precompiled_charsmap",
        "Prepend": "prepend",
        "Replace": "pattern content",
        "Strip": "strip_left strip_right",
    },
    "pre_tokenizer": {
        "ByteLevel": _BYTE_LEVEL,
        "CharDelimiterSplit": "delimiter",
        "Digits": "individual_digits",
        "FixedLength": "length",
        "Metaspace": _METASPACE,
        "Punctuation": "behavior",
        "Split": "pattern behavior invert",
    },
    "post_processor": {
        "BertProcessing": "sep cls",
        "ByteLevel": _BYTE_LEVEL,
        "RobertaProcessing": "sep cls trim_offsets add_prefix_space",
        "TemplateProcessing": "single pair special_tokens",
    },
    "decoder": {
        "BPEDecoder": "suffix",
        "ByteLevel": _BYTE_LEVEL,
        "CTC": "pad_token word_delimiter_token cleanup",
        "Metaspace": _METASPACE,
        "Replace": "pattern content",
        "Strip": "content start stop",
        "WordPiece": "prefix cleanup",
    },
}
_DEFAULTS = {
    "add_prefix_space": True,
    "behavior": "Isolated",
    "individual_digits": False,
    "invert": False,
    "length": 5,
    "prepend_scheme": "always",
    "split": True,
    "strip_accents": None,
    "trim_offsets": True,
    "use_regex": True,
}
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
BYTE_DECODER = {
    "type": "ByteLevel",
    "add_prefix_space": True,
    "trim_offsets": True,
    "use_regex": True,
}


def steps(definition: Mapping[str, Any], stage: str) -> list[Stage]:
    """The steps of one stage in order, with sequences flattened."""
    value = definition.get(stage)
    if value is None:
        return []
    if value["type"] != "Sequence":
        return [value]
    return [step for member in value[_MEMBERS[stage]] for step in steps({stage: member}, stage)]


def joined(stage: str, members: Sequence[Stage]) -> Stage | None:
    if len(members) > 1:
        return {"type": "Sequence", _MEMBERS[stage]: list(members)}
    return members[0] if members else None


def byte_splitting(pattern: str | None, prefix: bool) -> Stage | None:
    """The pre-tokenizer of a byte-level BPE with this pattern, or with GPT-2's."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix, "use_regex": pattern is None}
    splits = [] if pattern is None else [{"type": "Split", "pattern": {"Regex": pattern}}]
    return joined("pre_tokenizer", [*splits, to_bytes])


def respelled(document: Mapping[str, Any]) -> dict[str, Any]:
    """The four stages, checked, with each option written out.

    The library only checks them. Its own spelling varies with its version, and ours is stored.
    """
    stages = {}
    for stage in STAGES:
        members = [_complete(stage, step) for step in steps(document, stage)]
        for step in members:  # One at a time, because versions differ in what they will combine.
            JsonTokenizer(json.dumps({"version": "1.0", stage: step, "model": _NO_MODEL}))
        stages[stage] = joined(stage, members)
    return stages


def _complete(stage: str, step: Stage) -> Stage:
    kind = step["type"]
    if kind == "Metaspace" and step.get("add_prefix_space") is False:
        step = {**step, "prepend_scheme": "never"}
    complete = {"type": kind}
    for name in _OPTIONS[stage].get(kind, "").split():
        complete[name] = step.get(name, _DEFAULTS[name]) if name in _DEFAULTS else step[name]
    if "trim_offsets" in complete:
        complete["trim_offsets"] = True  # Offsets do not bear on ids.
    return complete


def framing(definition: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and those that it puts after."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(definition, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            sides = _around_texts(step, "single")
            if len(sides) != 2:
                raise ValueError("its post-processor's template must hold the text exactly once")
            before, after = sides[0] + before, after + sides[1]
    return before, after


def separator(definition: Mapping[str, Any]) -> list[int]:
    """The ids that the post-processor puts between the two texts of a pair."""
    between: list[int] = []
    for step in steps(definition, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            between += [step["sep"][1]] * (1 if step["type"] == "BertProcessing" else 2)
        elif step["type"] == "TemplateProcessing":
            between += [number for ids in _around_texts(step, "pair")[1:-1] for number in ids]
    return between


def _around_texts(step: Stage, which: str) -> list[list[int]]:
    runs: list[list[int]] = [[]]
    for item in step[which]:
        if "Sequence" in item:
            runs.append([])
        else:
            runs[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return runs


def template(before: Sequence[int], after: Sequence[int], tokens: Sequence[str]) -> Stage | None:
    """The post-processor that frames a text with these ids."""
    if not before and not after:
        return None

    def framed(text: str, type_id: int) -> list[Stage]:
        head, tail = (
            [{"SpecialToken": {"id": tokens[number], "type_id": type_id}} for number in side]
            for side in (before, after)
        )
        return [*head, {"Sequence": {"id": text, "type_id": type_id}}, *tail]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            tokens[number]: {"id": tokens[number], "ids": [number], "tokens": [tokens[number]]}
            for number in sorted({*before, *after})
        },
    }
