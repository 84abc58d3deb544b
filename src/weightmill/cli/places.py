"""The folders of a project, for commands that work beside the workflow."""

import argparse
from pathlib import Path
from typing import Any

import yaml

from weightmill.configuration.values import (
    CONFIG,
    DEFAULT_CACHE,
    WORKFLOW_SETTINGS,
    absolute,
    validate,
)
from weightmill.errors import WeightmillError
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
    try:
        config = yaml.safe_load(Path(CONFIG).read_bytes()) or {}
    except FileNotFoundError:
        return {}
    except yaml.YAMLError as error:
        raise WeightmillError(f"{CONFIG} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise WeightmillError(f"{CONFIG} must hold settings, as lines such as dtype: q8.")
    return validate(config)
