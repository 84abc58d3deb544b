"""From settings as people type them to validated `Settings`."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from weightmill.errors import Problems, WeightmillError
from weightmill.settings import DEFAULT_CACHE, NO_EVALUATION, Config, Settings
from weightmill.text import read_text

CONFIG = "config/config.yaml"  # in the working folder
SETTINGS = {field.name: field for field in fields(Config)}
WORKFLOW_SETTINGS = {"models": Config.models, "output_dir": Config.output_dir}
MOST_LAYERS = 10_000
LONGEST_NAME_BYTES = 200
LARGEST_PATTERN_FILE_BYTES = 1 << 20

ALIASES = {
    **dict.fromkeys(("fp32", "float32", "float"), "f32"),
    **dict.fromkeys(("fp16", "float16", "half"), "f16"),
    **dict.fromkeys(("q8_0", "int8"), "q8"),
    **{"bfloat16": "bf16", "q4": "q4_0"},
    **{f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
}
# Other tools' words, some of which are a letter away from a setting of another meaning.
MEANT = {"model": "source", **dict.fromkeys(("quant", "quantize", "quantise", "outtype"), "dtype")}
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
NUMBER = r"\+?\d(?:_?\d){0,19}(?:\.\d{0,20})?(?:e[+-]?\d{1,2})?"
SIZE = re.compile(rf"({NUMBER}) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Kind:
    """A setting's type without its `| None`, and what `Settings` notes of it."""

    type: inspect.Type
    notes: Mapping[str, Any]

    @property
    def form(self) -> str | None:
        return self.notes.get("form")

    @property
    def item(self) -> "Kind | None":
        return _kind(self.type.item_type) if isinstance(self.type, inspect.VarTupleType) else None


@cache
def kind_of(name: str) -> Kind:
    return _kind(inspect.type_info(SETTINGS[name].type))


def _kind(described: inspect.Type) -> Kind:
    notes: dict[str, Any] = {}
    while isinstance(described, inspect.Metadata | inspect.UnionType):
        if isinstance(described, inspect.Metadata):
            notes |= (described.extra or {}) | (described.extra_json_schema or {})
            described = described.type
        else:
            described = described.types[0]
    return Kind(described, notes)


def is_text(name: str) -> bool:
    return name in SETTINGS and isinstance(kind_of(name).type, inspect.StrType)


def schema() -> dict[str, Any]:
    """The JSON schema of settings in their one spelling."""
    described: dict[str, Any] = msgspec.json.schema(Config)["$defs"]["Config"]
    del described["properties"]["source"]["default"]  # a path on this machine
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, **described, "additionalProperties": False}


def settings_help() -> str:
    """A line for each setting, with its meaning and its default."""
    lines = []
    for name, field in SETTINGS.items():
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        shown = f" (default: {str(default).lower()})" if default and name != "source" else ""
        lines.append(f"  {name:<20}{kind_of(name).notes['description']}{shown}")
    return "\n".join(lines)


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

    word = name.lower()
    near = [MEANT[word]] if word in MEANT else difflib.get_close_matches(word, SETTINGS, 1, 0.8)
    hint = f"Did you mean {near[0]}?" if near else '"weightmill build --help" lists the settings.'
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


def matrix_settings(given: Mapping[str, Any]) -> set[str]:
    """Those that give the importance matrix. A folder of statistics can stand beside one."""
    names = {name for name in ("imatrix", "calibration") if given.get(name)}
    is_folder = os.path.isdir(os.path.expanduser(str(given.get("calibration"))))
    return names - {"calibration"} if is_folder else names


def validate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, in their one spelling."""
    problems, values = Problems(), {}
    for name, value in given.items():
        if name not in SETTINGS:
            problems.add(unknown_setting(str(name)))
        elif value is not None and value != "":
            values[name] = _spelled(value, kind_of(name))
            if not _conforms(values[name], SETTINGS[name].type):
                shown = textwrap.shorten(str(value), 300) if type(value) in (list, dict) else value
                problems.add(f"{name}={shown} is not valid: expected {_expected(kind_of(name))}.")
    if isinstance(stem := values.get("model_name"), str) and (fault := unfit_for_a_file(stem)):
        problems.add(f"model_name={stem!r} cannot be part of a file's name: {fault}.")
    if len(matrix_settings(values)) > 1:
        problems.add(
            "imatrix and calibration are both set. Keep imatrix to use a matrix that you have, "
            "or calibration to build one from a text."
        )
    problems.raise_if_any()
    return {name: value for name, value in values.items() if value != ""}


def resolve(given: Mapping[str, Any], folder: Path) -> Settings:
    """Relative paths are taken from `folder`."""
    values: dict[str, Any] = {}
    for name, value in ({"cache_dir": DEFAULT_CACHE} | validate(given)).items():
        form = kind_of(name).form
        if name == "evaluation" and value.strip().lower() == NO_EVALUATION:
            values[name] = NO_EVALUATION
        elif name in WORKFLOW_SETTINGS:
            continue
        elif form in ("path", "location", "patterns"):
            found = {"path": absolute, "location": locate, "patterns": _patterns}[form]
            values[name] = found(value, folder)
        else:
            values[name] = tuple(value) if isinstance(value, list) else value
    return Settings(**values)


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


def _patterns(text: str, folder: Path) -> str:
    """The patterns themselves, or those of a file in the form of `--tensor-type-file`."""
    path = absolute(text, folder)
    if "=" in text and not os.path.isfile(path):
        return text
    if not os.path.isfile(path):
        raise WeightmillError(
            f"tensor_types holds {text}, which is not PATTERN=TYPE and not a file. Write, for "
            "example, tensor_types=attn_v=q8_0,ffn_down=q6_k."
        )
    lines = read_text(Path(path), LARGEST_PATTERN_FILE_BYTES, "a file of types").splitlines()
    words = [word for line in lines for word in re.sub(r"(^|\s)#.*", "", line).split()]
    if not words:
        raise WeightmillError(f"tensor_types names {path}, which holds no PATTERN=TYPE.")
    return " ".join(words)


def _conforms(value: Any, annotation: Any) -> bool:
    try:
        msgspec.convert(value, annotation)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _spelled(value: Any, kind: Kind) -> Any:
    """The value in its one spelling, or as it is if it has none."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if item := kind.item:
        items = [_spelled(each, item) for each in _items(value)]
        if {type(each) for each in items} not in ({int}, {str}):
            return items
        order = item.notes.get("choices", ())
        if kind.form == "ordered" or (order and not set(items) <= set(order)):
            return list(dict.fromkeys(items))
        return sorted(set(items), key=order.index if order else None)
    if kind.form == "patterns":
        words = list(_assignments(value))
        return " ".join(words).strip() if all(isinstance(word, str) for word in words) else value
    if not isinstance(value, str | Real):
        return value
    text = str(value)
    word = text.strip().lower()
    if isinstance(kind.type, inspect.BoolType):
        return TRUTH.get(word, value)
    if not isinstance(kind.type, inspect.StrType):
        return value if (number := _number(word, kind)) is None else number
    if kind.form == "word":
        word = word.removeprefix("torch.").removesuffix(".0")
        plain = word.removeprefix("fit-")
        return word.removesuffix(plain) + ALIASES.get(plain, plain)
    if isinstance(value, float | bool):
        return value
    return text.strip() if kind.form == "name" else text


def _number(word: str, kind: Kind) -> float | None:
    if re.fullmatch(r"0x[0-9a-f]{1,16}", word):
        return int(word, 16)
    if kind.form == "size":
        return parse_size(word)
    if not re.fullmatch(NUMBER, f"0{word}" if word.startswith(".") else word):
        return None
    number = Fraction(word)
    is_whole = number.denominator == 1 and not isinstance(kind.type, inspect.FloatType)
    return int(number) if is_whole else float(number)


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


def _expected(kind: Kind) -> str:
    if item := kind.item:
        return _expected(item).replace("one of", "some of")
    if choices := kind.notes.get("choices") or getattr(kind.type, "values", None):
        others = f", or such as {kind.notes['examples']}" if kind.notes.get("examples") else ""
        return f"one of {', '.join(map(str, choices))}{others}"
    is_switch = isinstance(kind.type, inspect.BoolType)
    usual = "true or false" if is_switch else "text (in YAML, put it in quotes)"
    return str(kind.notes.get("expected", usual))
