"""From settings as people type them to validated `Settings`."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from weightmill.errors import Problems, WeightmillError
from weightmill.settings import EXAMPLE, Settings
from weightmill.workflow_files import WORKFLOW

CONFIG = "config/config.yaml"  # in the working folder
WORKFLOW_SETTINGS = {"models": "config/models.tsv", "output_dir": "output"}
DEFAULT_CACHE = ".weightmill"
MOST_LAYERS = 10_000

ALIASES = {
    **dict.fromkeys(("fp32", "float32", "float"), "f32"),
    **dict.fromkeys(("fp16", "float16", "half"), "f16"),
    **dict.fromkeys(("q8_0", "int8"), "q8"),
    **{"bfloat16": "bf16", "q4": "q4_0"},
    **{f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
    **{"compute_buffers": "buffers", "v1": "1", "v2": "2"},
}
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
WHOLE_NUMBER = re.compile(r"(\d{1,20})(?:\.0*)?")
RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@cache
def schema() -> dict[str, Any]:
    text = (WORKFLOW / "config" / "config.schema.yaml").read_bytes()
    loaded: dict[str, Any] = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return loaded


def parse_size(text: str) -> int | None:
    """Bytes from `5GiB`, `500 MB` or `1024`."""
    found = SIZE.fullmatch(text.strip())
    if found is None:
        return None
    number, unit, binary = found.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def unknown_setting(name: str) -> str:
    known = list(schema()["properties"])
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.4)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(known)}."
    return f"{name} is not a setting. {hint}"


def validate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, in their one spelling."""
    from jsonschema import Draft202012Validator

    problems, rules = Problems(), schema()["properties"]
    values = {}
    for name, value in given.items():
        if name not in rules:
            problems.add(unknown_setting(str(name)))
        elif value is not None and value != "":
            values[name] = _coerce(value, rules[name])
    for error in Draft202012Validator(schema()).iter_errors(values):
        name = str(error.path[0])
        problems.add(f"{name}={given[name]} is not valid: expected {_expectation(rules[name])}.")
    problems.raise_if_any()
    return values


def resolve(given: Mapping[str, Any], folder: Path) -> Settings:
    """Relative paths are taken from `folder`."""
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in validate(given).items()
        if name not in WORKFLOW_SETTINGS
    }
    for name in ("source", "quantized", "adapter"):
        if name in values:
            values[name] = locate(values[name], folder)
    for name in ("imatrix", "calibration", "evaluation"):
        if name in values:
            values[name] = absolute(values[name], folder)
    values["cache_dir"] = absolute(values.get("cache_dir", DEFAULT_CACHE), folder)
    return Settings(**{"source": str(EXAMPLE), **values})


def absolute(text: str, folder: Path) -> str:
    if "\0" in text:
        raise WeightmillError(f"The path {text!r} holds a NUL character.")
    # A shell does not expand the ~ of `source=~/model` everywhere, but a name may also start so.
    path = folder / text if os.path.lexists(folder / text) else folder / os.path.expanduser(text)
    return os.path.realpath(path) if ".." in path.parts else str(path)


def locate(text: str, folder: Path) -> str:
    """A hub id as it is, and anything else as an absolute path. What exists here comes first."""
    if HUB_ID.fullmatch(text) and not os.path.lexists(folder / text):
        return text
    return absolute(text, folder)


def _coerce(value: Any, rule: Mapping[str, Any]) -> Any:
    """The value in the rule's type, or as it is for the schema to refuse."""
    if rule["type"] == "array":
        items = [_coerce(item, rule["items"]) for item in _items(value)]
        if order := rule["items"].get("enum"):
            return [item for item in order if item in items] + [i for i in items if i not in order]
        return sorted(set(items)) if all(type(item) is int for item in items) else items
    if not isinstance(value, str | int | float):
        return value
    text = str(value)
    if rule["type"] == "boolean":
        return TRUTH.get(text.strip().lower(), value)
    if rule.get("format") == "size":
        return value if (size := parse_size(text)) is None else size
    if rule["type"] == "integer":
        return int(found[1]) if (found := WHOLE_NUMBER.fullmatch(text.strip())) else value
    if "enum" in rule:
        word = text.strip().lower().removeprefix("torch.").removesuffix(".0")
        return word if word in rule["enum"] else ALIASES.get(word, word)
    return value if isinstance(value, float | bool) else text


def _items(value: Any) -> Iterator[Any]:
    """A list, or words with commas between them. `3-6` stands for four layers."""
    for item in (
        value if isinstance(value, list | tuple) else re.findall(r"[^\s,;\[\]]+", str(value))
    ):
        span = RANGE.fullmatch(str(item))
        if span and int(span[1]) <= int(span[2]) <= MOST_LAYERS:
            yield from range(int(span[1]), int(span[2]) + 1)
        else:
            yield item


def _expectation(rule: Mapping[str, Any]) -> str:
    if rule["type"] == "array":
        choices = rule["items"].get("enum")
        return f"some of {', '.join(choices)}" if choices else "layer numbers such as 0,3,10-20"
    if "enum" in rule:
        return f"one of {', '.join(map(str, rule['enum']))}"
    if "pattern" in rule:
        return "a name such as gpt-2"
    if rule.get("format") == "size":
        return "a size such as 5GiB or 500MB"
    return {
        "boolean": "true or false",
        "integer": "a whole number above 0",
        "string": "text (in YAML, put it in quotes)",
    }[rule["type"]]
