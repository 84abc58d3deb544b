"""The settings in a config file, with every value as the text that was written."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from weightmill.errors import WeightmillError
from weightmill.text import read_text

SECTION = "weightmill"
LARGEST_CONFIG_BYTES = 4 << 20
DEEPEST_NESTING = 64
MOST_VALUES = 50_000  # in the settings, with aliases written out

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
TAG = "tag:yaml.org,2002:"
# What YAML makes of "C:\temp" and "C:\new".
ESCAPED_DRIVE = re.compile(r"[A-Za-z]:[\x00-\x1f\x85\xa0\u2028\u2029]")
TOO_DEEP = f"This is nested over the limit of {DEEPEST_NESTING} levels."
BACKSLASHES = "In double quotes a backslash starts an escape: put a path in single quotes."


def read_config(path: str | Path, section_only: bool = False) -> dict[str, Any]:
    """The settings of a YAML or JSON file, not yet validated. One left blank is None."""
    try:
        text = read_text(Path(path), LARGEST_CONFIG_BYTES, "a config file")
    except FileNotFoundError:
        return {}
    root = _compose(path, text)
    if root is None or root.tag == f"{TAG}null":
        return {}
    top = root.value if isinstance(root, yaml.MappingNode) else []
    if section_only and all(key.value != SECTION for key, _ in top):
        return {}
    if any(key.value == "__use_yte__" for key, _ in top):
        return _templated(path)
    if ours := [(key, value) for key, value in top if key.value == SECTION]:
        root = yaml.MappingNode(root.tag, ours, root.start_mark, root.end_mark)
    config = _value(path, root, 0, iter(range(MOST_VALUES)))
    if not isinstance(config, dict):
        raise _refusal(path, root, "Expected settings, as lines such as dtype: q8.")
    try:
        return section(config)
    except WeightmillError as error:
        raise WeightmillError(f"{path}: {error}") from None


def section(config: Mapping[str, Any]) -> dict[str, Any]:
    """Our part of a config: its `weightmill` section if it has one, and else all of it."""
    ours = config.get(SECTION, config)
    if ours is None:
        return {}
    if not isinstance(ours, Mapping):
        raise WeightmillError(
            f"{SECTION}: must hold settings, as indented lines such as dtype: q8."
        )
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in ours.items()
    }


def _compose(path: str | Path, text: str) -> yaml.Node | None:
    """The file's tree, in which an alias is still the one node that it names."""
    try:
        # JSON is YAML but for its spelling of characters outside the basic plane.
        return _of_json(json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str))
    except (ValueError, RecursionError):
        pass
    try:
        # libyaml composes by recursion, and would overflow the stack.
        depth = 0
        for event in yaml.parse(text, LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise _refusal(path, event, TOO_DEEP)
        root: yaml.Node | None = yaml.compose(text, LOADER)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "scanning" in str(error.context) else error.problem_mark
        line = mark.line if mark else 0
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "nesting depth" in problem:  # libyaml's own limit, which it meets while reading ahead
            raise WeightmillError(f"{path}, line {line + 1}: {TOO_DEEP}") from None
        hint = f" {BACKSLASHES}" if re.search("escape|hex", problem) else ""
        if re.match(r" *\t", "".join(text.splitlines()[line : line + 1])):
            hint = " Indent with spaces, not tabs."
        raise WeightmillError(
            f"{path}, line {line + 1}: This is not valid YAML: {problem}.{hint}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise WeightmillError(
            f"{path}, line {line}: YAML cannot hold the character U+{error.character:04X}. "
            "Save the file as UTF-8 text."
        ) from None
    return root


def _of_json(value: Any) -> yaml.Node:
    if isinstance(value, tuple):
        return yaml.MappingNode(f"{TAG}map", [(_of_json(k), _of_json(v)) for k, v in value])
    if isinstance(value, list):
        return yaml.SequenceNode(f"{TAG}seq", [_of_json(item) for item in value])
    text = value if isinstance(value, str) else json.dumps(value)
    return yaml.ScalarNode(f"{TAG}null" if value is None else f"{TAG}str", text)


def _value(path: str | Path, node: yaml.Node, depth: int, allowance: Iterator[int]) -> Any:
    if depth > DEEPEST_NESTING:
        raise _refusal(path, node, TOO_DEEP)
    if next(allowance, None) is None:
        limit = (
            f"With aliases written out, the settings are over the limit of {MOST_VALUES:,} values."
        )
        raise _refusal(path, node, limit)
    if not node.tag.startswith(TAG) or "/" in node.tag:
        raise _refusal(path, node, f"The tag {node.tag} is not read. Write the value itself.")
    if isinstance(node, yaml.ScalarNode):
        if node.style == '"' and ESCAPED_DRIVE.match(node.value):
            raise _refusal(path, node, BACKSLASHES)
        return None if node.tag == f"{TAG}null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(path, item, depth + 1, allowance) for item in node.value]
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, child in node.value:
        value = _value(path, child, depth + 1, allowance)
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal(path, key, "Expected a name. Put a value with braces in quotes.")
        if key.tag == f"{TAG}merge":
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise _refusal(path, key, "Only settings can be merged with <<.")
                merged = other | merged
        elif key.value in own:
            raise _refusal(path, key, f"{key.value} is given twice. Keep one.")
        else:
            own[key.value] = value
    return merged | own


def _templated(path: str | Path) -> dict[str, Any]:
    """A file that asks for Snakemake's template engine is Snakemake's to read."""
    from snakemake.common.configfile import load_configfile

    return section(load_configfile(path))


def _refusal(path: str | Path, place: yaml.Node | yaml.Event, message: str) -> WeightmillError:
    line = f", line {place.start_mark.line + 1}" if place.start_mark else ""
    return WeightmillError(f"{path}{line}: {message}")
