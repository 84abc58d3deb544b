"""Which settings an output folder is built with: the run's own, or those of a row of the sheet."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from weightmill.configuration.files import SECTION, read_config, section
from weightmill.configuration.sheet import PATH_VARIABLE, Row, read_sheet
from weightmill.configuration.values import (
    CONFIG,
    SETTINGS,
    WORKFLOW_SETTINGS,
    absolute,
    is_text,
    matrix_settings,
    resolve,
    validate,
)
from weightmill.errors import Problems, WeightmillError
from weightmill.settings import Settings


@dataclass(frozen=True)
class Model:
    name: str  # a row's
    folder: str  # ends with a slash, or is empty
    settings: Settings
    refusal: str | None = None
    uses_example: bool = False  # whether no source was given for it


def settings_of_run(
    config: Mapping[str, Any], arguments: Sequence[str], configfiles: Iterable[str | Path] = ()
) -> dict[str, Any]:
    """The working folder's config file, under what Snakemake took from its command line."""
    written: dict[str, Any] = {}
    for path in configfiles:
        written |= read_config(path)
    handed = section(config)
    # Snakemake has read these files too, and has taken some text for numbers or dates.
    handed |= {
        name: text
        for name, text in written.items()
        if not isinstance(handed.get(name), str | None) and is_text(name)
    }
    return overlay(read_config(CONFIG), as_typed({**config, SECTION: handed}, arguments)[SECTION])


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `over` win, and its importance matrix does so however either names one."""
    replaced = matrix_settings(under) if matrix_settings(over) else set()
    return {name: value for name, value in under.items() if name not in replaced} | dict(over)


def as_typed(config: Mapping[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """Snakemake reads `--config` values as numbers or YAML, which mangles paths and revisions.

    If the config has a `weightmill` section, the values go into it, since only that is read.
    """
    problems, typed = Problems(), {}
    for name, text in dict(_config_arguments(arguments)).items():
        # Snakemake keeps only the last --config, and would lose the source in an earlier one.
        if name == SECTION or name not in {*config, *SETTINGS}:
            continue
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        text = text[1:-1] if is_quoted else text
        if not text.strip() and name in SETTINGS:
            problems.add(
                f"{name}= has no value. Is a shell variable not set? Give a value, or leave "
                f"{name} out."
            )
        is_collection = name == "tensor_types" and isinstance(config.get(name), list | dict)
        typed[name] = text if is_text(name) and not is_collection else config.get(name, text)
    problems.raise_if_any()
    if SECTION in config:
        return {**config, SECTION: overlay(section(config), typed)}
    return {**config, **typed}


def _config_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    in_config = False
    for argument in arguments:
        if argument.startswith("-"):
            flag = re.match(r"(--config(=|$)|-C=?)", argument)
            in_config, argument = bool(flag), argument[flag.end() :] if flag else ""
        name, equals, text = argument.partition("=")
        if in_config and equals:
            yield name, text


class Models:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.given = validate(config)
        places = WORKFLOW_SETTINGS | self.given
        self.sheet = Path(absolute(places["models"], Path.cwd()))
        self.output_dir = Path(absolute(places["output_dir"], Path.cwd()))
        is_near = not os.path.isabs(os.path.expanduser(places["output_dir"]))
        spelled = os.path.relpath(self.output_dir) if is_near else str(self.output_dir)
        folder = "" if spelled == "." else os.path.join(spelled, "")
        if found := PATH_VARIABLE.search(folder):
            raise WeightmillError(
                f"output_dir holds {found[0]}, which Snakemake reads as a path variable. Choose "
                "a folder without it."
            )
        settings = resolve(self.given, Path.cwd())
        self.main = Model("", folder, settings, uses_example="source" not in self.given)

    @cached_property
    def rows(self) -> list[Model]:
        return [self._of_row(row) for row in read_sheet(self.sheet)]

    def at(self, folder: str) -> Model:
        """A folder that is nobody's gets a model whose build is refused."""
        home, path = os.path.realpath(self.output_dir), os.path.abspath(folder)
        if os.path.realpath(path) == home:
            return self.main
        name = os.path.basename(path)
        if os.path.realpath(os.path.dirname(path)) != home:
            refusal = (
                f"Targets are in {self.main.folder or './'}, not in {folder or './'}. To build "
                f"there, add --config output_dir={os.path.normpath(folder)}"
            )
            return Model(name, folder, self.main.settings, refusal)
        try:
            if name in self._named:
                return self._named[name]
        except WeightmillError as error:
            return Model(name, folder, self.main.settings, str(error))
        names = ", ".join(model.name for model in self.rows)
        refusal = f"{self.sheet} has no row named {name}. It has: {names or 'none'}."
        return Model(name, folder, self.main.settings, refusal)

    @cached_property
    def _named(self) -> dict[str, Model]:
        return {key: row for row in self.rows for key in (row.name, Path(row.folder).name)}

    def _of_row(self, row: Row) -> Model:
        settings = self.main.settings
        refusal = misnamed = row.refusal or self._refuse_taken(row.name)
        try:
            settings = resolve(overlay(self.given, row.cells), Path.cwd())
        except WeightmillError as error:
            refusal = refusal or str(error)
        # A name that is refused is never made a path.
        folder = f"{self.main.folder}{f'.line-{row.line}' if misnamed else row.name}/"
        if refusal:
            refusal = f"{self.sheet}, line {row.line}: {refusal}"
        uses_example = self.main.uses_example and "source" not in row.cells and not refusal
        return Model(row.name, folder, settings, refusal, uses_example)

    def _refuse_taken(self, name: str) -> str | None:
        """A row and a target may have one name. The first to be built keeps the path."""
        if not (self.output_dir / f"{name}.provenance.json").exists():
            return None
        if not (self.output_dir / name).exists():
            return None
        return f"{self.main.folder}{name} is a target that has been built. Rename the row."
