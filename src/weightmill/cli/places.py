"""The folders of a project, for commands that work beside the workflow."""

import argparse
from pathlib import Path
from typing import Any

from weightmill.configuration.files import read_config
from weightmill.configuration.values import (
    CONFIG,
    WORKFLOW_SETTINGS,
    absolute,
    validate,
)
from weightmill.settings import DEFAULT_CACHE
from weightmill.store.cache import Cache


def add_cache_dir(parser: argparse.ArgumentParser) -> None:
    default = f"cache_dir in {CONFIG}, or {DEFAULT_CACHE}"
    parser.add_argument("--cache-dir", metavar="FOLDER", help=f"the cache (default: {default})")


def cache_of(args: argparse.Namespace) -> Cache:
    return Cache(_folder(args.cache_dir or _configured().get("cache_dir", DEFAULT_CACHE)))


def output_dir_of(args: argparse.Namespace) -> Path:
    return _folder(args.output_dir or (WORKFLOW_SETTINGS | _configured())["output_dir"])


def _folder(text: str) -> Path:
    return Path(absolute(text, Path.cwd()))


def _configured() -> dict[str, Any]:
    return validate(read_config(CONFIG))
