"""The start of a run: its settings, and the folders that its rules answer for."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightmill.configuration.files import read_config, section
from weightmill.configuration.models import Models, overlay, settings_of_run
from weightmill.configuration.values import CONFIG
from weightmill.errors import WeightmillError
from weightmill.workflow import closing, locks
from weightmill.workflow.run import Host, Run
from weightmill.workflow_files import STATE


def open_run(
    config: Mapping[str, Any],
    host: Callable[[], Host],
    arguments: Sequence[str] | None,
    configfiles: Iterable[str | Path],
    is_job: bool,
    is_dry: bool,
) -> Run:
    """`arguments` are None when the command line, like the config file, is another workflow's."""
    if arguments is None:
        try:
            models = Models(overlay(read_config(CONFIG, section_only=True), section(config)))
        except WeightmillError as error:
            hint = "\nIn a config that you share with weightmill, give it a weightmill: section."
            raise WeightmillError(f"{error}{hint * ('not a setting' in str(error))}") from None
    else:
        models = Models({} if is_job else settings_of_run(config, arguments, configfiles))
    if arguments is not None and not is_job:
        STATE.mkdir(parents=True, exist_ok=True)
        closing.listen()
        if not is_dry:
            locks.lock_working_folder()
    if not is_job:
        _remove_dead_links(models.output_dir)
    return Run(models, _folder_pattern(models, is_main=arguments is not None), host)


def _remove_dead_links(outputs: Path) -> None:
    """Those to parts that have left the cache. Snakemake takes one for a file, and then fails."""
    for pattern in ("*.steps/*-*.part", "*/*.steps/*-*.part"):
        for path in outputs.glob(pattern):
            if not path.exists():
                with suppress(OSError):
                    path.unlink()


def _folder_pattern(models: Models, is_main: bool) -> str:
    """An imported workflow matches its own folders alone, so that others may stand beside it."""
    if is_main:
        return "(?:.*/)?"
    homes = {models.main.folder, os.path.join(models.output_dir, "")}
    rows = []
    with suppress(WeightmillError):
        rows = [Path(row.folder).name for row in models.rows]
    inner = "|".join(f"{_escaped(row)}/" for row in rows)
    return f"(?:{'|'.join(map(_escaped, sorted(homes)))})(?:{inner}|)"


def _escaped(text: str) -> str:
    """As a regular expression in which Snakemake finds no brace and no path variable."""
    return "".join(
        char if char.isalnum() or char == "/" else f"\\U{ord(char):08x}" for char in text
    )
