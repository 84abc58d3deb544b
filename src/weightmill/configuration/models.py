"""Which settings an output folder is built with: the run's own, or those of a row of the sheet."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from weightmill.configuration.sheet import Row, read_sheet
from weightmill.configuration.values import WORKFLOW_SETTINGS, absolute, resolve, schema, validate
from weightmill.errors import WeightmillError
from weightmill.settings import Settings


@dataclass(frozen=True)
class Model:
    name: str  # a row's
    folder: str  # ends with a slash, or is empty
    settings: Settings
    refusal: str | None = None


def as_typed(config: Mapping[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """Snakemake reads `--config` values as numbers or YAML, which mangles paths and revisions."""
    given, in_config = dict(config), False
    for argument in arguments:
        if argument.startswith("-"):
            flag, _, argument = argument.partition("=")
            in_config = flag in ("--config", "-C")
        name, _, text = argument.partition("=")
        rule = schema()["properties"].get(name, {})
        if in_config and name in given and rule.get("type") == "string":
            is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
            given[name] = text[1:-1] if is_quoted else text
    return given


class Models:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.given = validate(config)
        places = WORKFLOW_SETTINGS | self.given
        self.sheet = Path(absolute(places["models"], Path.cwd()))
        self.output_dir = Path(absolute(places["output_dir"], Path.cwd()))
        is_near = not os.path.isabs(os.path.expanduser(places["output_dir"]))
        spelled = os.path.relpath(self.output_dir) if is_near else str(self.output_dir)
        folder = "" if spelled == "." else os.path.join(spelled, "")
        self.main = Model("", folder, resolve(self.given, Path.cwd()))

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
            named = {Path(model.folder).name: model for model in self.rows}
        except WeightmillError as error:
            return Model(name, folder, self.main.settings, str(error))
        names = ", ".join(model.name for model in self.rows)
        refusal = f"{self.sheet} has no row named {name}. It has: {names or 'none'}."
        return named.get(name) or Model(name, folder, self.main.settings, refusal)

    def _of_row(self, row: Row) -> Model:
        settings, refusal = self.main.settings, row.refusal
        try:
            settings = resolve(self.given | row.cells, Path.cwd())
        except WeightmillError as error:
            refusal = refusal or str(error)
        # A name that is refused is never made a path.
        folder = f"{self.main.folder}{f'.line-{row.line}' if row.refusal else row.name}/"
        if refusal:
            refusal = f"{self.sheet}, line {row.line}: {refusal}"
        return Model(row.name, folder, settings, refusal)
