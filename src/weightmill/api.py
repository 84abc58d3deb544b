"""`weightmill.build`: the workflow, from Python or a notebook."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill.cli.display import Display
from weightmill.cli.launch import launch
from weightmill.configuration.files import read_config
from weightmill.configuration.models import Models, overlay
from weightmill.configuration.values import CONFIG, validate
from weightmill.errors import WeightmillError
from weightmill.store.checksums import sha256_of
from weightmill.targets import SUMMARY

Target = str | os.PathLike[str]


@dataclass(frozen=True)
class Output:
    path: Path  # absolute
    sha256: str  # of the file, or of a folder's SHA256SUMS
    provenance: dict[str, Any] | None = field(repr=False)  # None for a file such as summary.tsv


def build(
    *targets: Target | list[Target], cores: int | None = None, force: bool = False, **settings: Any
) -> list[Output]:
    """Build the targets in the current folder, as `weightmill build` does, and describe each.

    The settings lie over those of config/config.yaml. A failure raises `weightmill.Error`.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    given = json.loads(json.dumps(given, default=_plain))
    if empty := [name for name, value in given.items() if value == ""]:
        raise WeightmillError(f"{empty[0]} is empty. Give a value, or leave {empty[0]} out.")
    validate(given)
    main = Models(overlay(read_config(CONFIG), given)).main
    meanings = {"all": [main.folder + name for name in main.settings.targets]}
    meanings["sheet"] = [main.folder + SUMMARY]
    listed = [each if isinstance(each, list) else [each] for each in targets]
    names = [os.fspath(target) for some in listed for target in some] or ["all"]
    paths = [path for name in names for path in meanings.get(name, [name])]
    display = Display(has_bar=sys.stderr.isatty())
    with TemporaryDirectory() as folder:
        config = Path(folder, "settings.json")
        config.write_text(json.dumps(given, ensure_ascii=False), "utf-8")
        flags = [f"--configfile={config}", f"--cores={cores or 'all'}", *["--force"] * force]
        outcome = launch([*flags, "--", *paths], display.show)
    display.close()
    if outcome.status:
        raise WeightmillError("\n".join(line.removeprefix("error: ") for line in outcome.errors))
    return [_output(Path(path).absolute()) for path in paths]


def _plain(value: Any) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else list(value)


def _output(path: Path) -> Output:
    recorded = Path(f"{path}.provenance.json")
    if not recorded.exists():
        return Output(path, sha256_of(path), None)
    provenance = json.loads(recorded.read_bytes())
    return Output(path, provenance["sha256"], provenance)
