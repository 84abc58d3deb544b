"""The stages of a tokenizer.json around its model, each in one spelling."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Stage = dict[str, Any]

_MEMBERS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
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


def respelled(document: Mapping[str, Any]) -> dict[str, Any]:
    """The four stages as `tokenizers` writes them today, which also checks them."""
    from tokenizers import Tokenizer

    stages = {stage: document.get(stage) for stage in _MEMBERS}
    try:
        written = Tokenizer.from_str(json.dumps({**stages, "model": _NO_MODEL})).to_str()
    except BaseException as error:
        # The library raises bare Exception, and a panic in it derives from BaseException.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise ValueError(f"the tokenizers library refuses it ({error})") from None
    current = json.loads(written)
    for stage in _MEMBERS:
        members = steps(current, stage)
        for step in members:
            if "trim_offsets" in step:
                step["trim_offsets"] = True  # Offsets do not bear on ids.
        stages[stage] = joined(stage, members)
    return stages


def framing(definition: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and those that it puts after."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(definition, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            before, after = [step["cls"][1], *before], [*after, step["sep"][1]]
        elif step["type"] == "TemplateProcessing":
            sides: list[list[int]] = [[]]
            for item in step["single"]:
                if "Sequence" in item:
                    sides.append([])
                else:
                    sides[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            if len(sides) != 2:
                raise ValueError("its post-processor's template must hold the text exactly once")
            before, after = sides[0] + before, after + sides[1]
    return before, after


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
