"""A tokenizer.json of version 2.0, which `tokenizers` 1.0 saves, in the terms of version 1.0."""

from collections.abc import Mapping
from typing import Any

from weightmill.sources.tokenizers.declarations import ROLES, as_text
from weightmill.sources.tokenizers.patterns import GPT2
from weightmill.sources.tokenizers.stages import STAGES, Stage, joined, steps


def as_version_1(document: Mapping[str, Any]) -> Mapping[str, Any]:
    version = document.get("version") or "1.0"
    if version == "1.0":
        return document
    if version != "2.0":
        raise ValueError(f"its version is {version!r:.20}, and only 1.0 and 2.0 are known")
    stages = {stage: [_step(step) for step in steps(document, stage)] for stage in STAGES}
    splits, spaces = stages["pre_tokenizer"], document.get("piece_normalizer") or {"type": None}
    if document["model"].get("byte_level"):
        own_pattern = _take(splits, -1, {"Regex": GPT2}, "Isolated")
        prefix = spaces["type"] == "PrefixSpace" and not splits
        splits.append({"type": "ByteLevel", "add_prefix_space": prefix, "use_regex": own_pattern})
        spaces = {"type": None} if prefix else spaces
    if spaces["type"] == "Metaspace":
        mark = spaces["replacement"]
        metaspace = {
            "type": "Metaspace",
            "replacement": mark,
            "prepend_scheme": spaces["prepend"],
            "split": _take(splits, 0, {"String": mark}, "MergedWithNext"),
        }
        squeezes = spaces.get("whitespace_match") == "any_unicode"
        splits[:0] = [*[{"type": "WhitespaceSplit"}] * squeezes, metaspace]
    elif spaces["type"] is not None:
        raise ValueError(f"its piece_normalizer {spaces['type']!r:.40} is not supported there")
    return {**document, **{stage: joined(stage, stages[stage]) for stage in STAGES}}


def roles_in(document: Mapping[str, Any]) -> dict[str, str]:
    """Version 2.0 may name its special tokens itself."""
    named = document.get("role_to_token") or {}
    return {role: as_text(named[f"{role}_token"]) for role in ROLES if named.get(f"{role}_token")}


def _take(splits: list[Stage], place: int, pattern: Stage, behavior: str) -> bool:
    """Remove the split at that place if it is this one, which version 1.0 holds as an option."""
    step = splits[place] if splits else {}
    found = step.get("pattern") == pattern and step.get("behavior", "Isolated") == behavior
    if found and not step.get("invert"):
        del splits[place]
        return True
    return False


def _step(step: Stage) -> Stage:
    if isinstance(regex := step.get("pattern", {}).get("Regex"), dict):
        return {**step, "pattern": {"Regex": regex["pattern"]}}
    if step["type"] != "TemplateProcessing":
        return step
    tokens: dict[str, Stage] = {}

    def item(entry: Stage) -> Stage:
        if "seq" in entry:
            return {"Sequence": {"id": entry["seq"], "type_id": entry.get("type_id", 0)}}
        name, ids = str(entry["ids"]), entry["ids"]
        tokens[name] = {"id": name, "ids": ids, "tokens": list(map(str, ids))}
        return {"SpecialToken": {"id": name, "type_id": entry.get("type_id", 0)}}

    templates = {key: list(map(item, step.get(key) or [])) for key in ("single", "pair")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": tokens}
