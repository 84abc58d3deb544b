"""From settings as people type them to validated `Settings`."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cache
from numbers import Real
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
LONGEST_NAME_BYTES = 200
# Either gives the importance matrix.
MATRIX_SETTINGS = {"imatrix", "calibration"}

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
NUMBER = r"\+?\d(?:_?\d){0,19}(?:\.\d{0,20})?(?:e[+-]?\d{1,2})?"
SIZE = re.compile(rf"({NUMBER}) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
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
    import difflib

    known = list(schema()["properties"])
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.4)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(known)}."
    return f"{name} is not a setting. {hint}"


def unfit_for_a_file(name: str) -> str | None:
    """Why a file or folder cannot have this name."""
    if "/" in name or name.startswith("."):
        return "leave out slashes and a leading dot"
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        return "it holds a control character, such as a tab or a line break"
    if len(name.encode()) > LONGEST_NAME_BYTES:
        return f"it is over {LONGEST_NAME_BYTES} bytes"
    return None


def validate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, in their one spelling."""
    problems, rules = Problems(), schema()["properties"]
    values = {}
    for name, value in given.items():
        if name not in rules:
            problems.add(unknown_setting(str(name)))
        elif value is not None and value != "":
            values[name] = _coerce(value, rules[name])
            if not _conforms(values[name], rules[name]):
                shown = (
                    textwrap.shorten(str(value), 300) if isinstance(value, list | dict) else value
                )
                problems.add(f"{name}={shown} is not valid: expected {_expectation(rules[name])}.")
    if isinstance(stem := values.get("model_name"), str) and (fault := unfit_for_a_file(stem)):
        problems.add(f"model_name={stem!r} cannot be part of a file's name: {fault}.")
    if values.keys() >= MATRIX_SETTINGS:
        problems.add(
            "imatrix and calibration are both set. Keep imatrix to use a matrix that you have, "
            "or calibration to build one from a text."
        )
    problems.raise_if_any()
    return {name: value for name, value in values.items() if value != ""}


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
    for name in ("imatrix", "calibration", "evaluation", "card", "chat_template"):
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
    """The value in the rule's type, or as it is for the rule to refuse."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if rule["type"] == "array":
        items = [_coerce(item, rule["items"]) for item in _items(value)]
        if not all(_conforms(item, rule["items"]) for item in items):
            return items
        if rule.get("format") == "ordered":
            return list(dict.fromkeys(items))
        order = rule["items"].get("enum")
        return sorted(set(items), key=order.index if order else None)
    if rule.get("format") == "assignments":
        words = list(_assignments(value))
        return " ".join(words).strip() if all(isinstance(word, str) for word in words) else value
    if not isinstance(value, str | Real):
        return value
    text = str(value)
    word = text.strip().lower()
    if rule["type"] == "boolean":
        return TRUTH.get(word, value)
    if rule["type"] == "integer":
        if re.fullmatch(r"0x[0-9a-f]{1,16}", word):
            return int(word, 16)
        if rule.get("format") == "size":
            return value if (size := parse_size(text)) is None else size
        is_whole = re.fullmatch(NUMBER, word) and Fraction(word).denominator == 1
        return int(Fraction(word)) if is_whole else value
    if "enum" in rule:
        word = word.removeprefix("torch.").removesuffix(".0")
        return word if word in rule["enum"] else ALIASES.get(word, word)
    if rule.get("format") == "name":
        text = text.strip()
    return value if isinstance(value, float | bool) else text


def _conforms(value: Any, rule: Mapping[str, Any]) -> bool:
    """The keywords that our schema uses. Importing jsonschema would slow every run."""
    kind = {"array": list, "boolean": bool, "integer": int, "string": str}[rule["type"]]
    if type(value) is not kind:
        return False
    if isinstance(value, list):
        return len(value) >= rule["minItems"] and all(_conforms(i, rule["items"]) for i in value)
    return (
        ("enum" not in rule or value in rule["enum"])
        and ("minimum" not in rule or value >= rule["minimum"])
        and ("pattern" not in rule or re.fullmatch(rule["pattern"], str(value)) is not None)
    )


def _assignments(value: Any) -> Iterator[Any]:
    """`PATTERN=TYPE` for each entry of a list or mapping. A pattern's text is never split."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            yield from (f"{k}={v}" if isinstance(v, str) else v for k, v in item.items())
        else:
            yield item


def _items(value: Any) -> Iterator[Any]:
    """A list, or words with commas between them. `3-6` stands for four layers."""
    is_list = isinstance(value, list | tuple | range)
    for item in value if is_list else re.findall(r"[^\s,;\[\]]+", str(value)):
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
    if rule.get("format") == "assignments":
        return "patterns with types, such as attn_v=q8_0"
    if rule.get("format") == "size":
        return "a size such as 5GiB or 500MB"
    return {
        "boolean": "true or false",
        "integer": "a whole number above 0",
        "string": "text (in YAML, put it in quotes)",
    }[rule["type"]]
