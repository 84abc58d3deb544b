"""`weightmill gc`: the size of the cache, and making it smaller."""

import argparse
import os
import re
from pathlib import Path

from weightmill.cli.places import add_cache_dir, cache_of, output_dir_of
from weightmill.configuration.values import parse_size
from weightmill.errors import WeightmillError
from weightmill.progress import human_size
from weightmill.store.atomic import remove, try_lock
from weightmill.store.collect import KINDS, LEFTOVERS, choose, size_of, survey
from weightmill.targets import TARGETS
from weightmill.workflow.step_files import unfinished

AGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw]?)")
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "": 86400, "w": 7 * 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With neither limit, only what killed jobs left is removed."
    parser.add_argument("-n", "--dry-run", action="store_true", help="remove nothing")
    parser.add_argument(
        "--older-than", type=_age, metavar="AGE", help="remove what was last used before, say, 30d"
    )
    parser.add_argument(
        "--max-size", type=_size, metavar="SIZE", help="remove the least recently used beyond SIZE"
    )
    add_cache_dir(parser)
    parser.add_argument(
        "--output-dir", metavar="FOLDER", help="where to clear unfinished outputs (default: output)"
    )


def main(args: argparse.Namespace) -> int:
    cache = cache_of(args)
    if args.cache_dir and not cache.root.is_dir():
        raise WeightmillError(f"There is no cache at {cache.root}.")
    found = survey(cache)
    print(cache.root)
    for kind in (*KINDS, LEFTOVERS):
        sizes = [item.nbytes for item in found.items if item.kind == kind]
        print(f"  {kind:<10}{len(sizes):>8,}{human_size(sum(sizes)):>10}")
    chosen = choose(found, args.older_than, args.max_size)
    removed = [item for item in chosen if args.dry_run or item.remove()]
    freed = sum(item.nbytes for item in removed)
    left = sum(item.nbytes for item in found.items) - freed
    verb = "Would remove" if args.dry_run else "Removed"
    print(f"{verb} {len(removed):,} entries ({human_size(freed)}), leaving {human_size(left)}.")
    if found.running:
        print(f"Builds are running ({found.running}), so what they may need was left alone.")
    for folder, size in _clear_unfinished(output_dir_of(args), args.dry_run):
        print(f"{verb} the unfinished {folder} ({human_size(size)}).")
    return 0


def _clear_unfinished(outputs: Path, dry_run: bool) -> list[tuple[Path, int]]:
    """A run holds the lock of its output folder from start to end."""
    if not outputs.is_dir():
        return []
    descriptor = os.open(outputs, os.O_RDONLY)
    try:
        if not try_lock(descriptor):
            return []
        cleared = []
        for name in (f"{row}{target}.steps" for row in ("", "*/") for target in TARGETS):
            for steps in outputs.glob(name):
                cleared += [(path, size_of(path)) for path in unfinished(steps)]
        for path, _ in () if dry_run else cleared:
            remove(path)
        return cleared
    finally:
        os.close(descriptor)


def _age(text: str) -> float:
    found = AGE.fullmatch(text.strip().lower())
    if found is None:
        raise argparse.ArgumentTypeError(f"{text} is not an age such as 12h, 30d or 2w")
    return float(found[1]) * SECONDS[found[2]]


def _size(text: str) -> int:
    size = parse_size(text)
    if size is None:
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 50GB or 500MiB")
    return size
