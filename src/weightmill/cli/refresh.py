"""`weightmill refresh`: move the pin of a hub revision to the commit that it names now."""

import argparse
from contextlib import suppress

from weightmill.cli.places import add_cache_dir, cache_of
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import HubOrigin
from weightmill.sources.hub.client import is_hub_id
from weightmill.sources.hub.listing import ask_hub
from weightmill.sources.hub.pins import read_pin, write_pin
from weightmill.sources.hub.records import doubt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo", metavar="HUB_ID")
    parser.add_argument("--revision", default="main", help="a branch or a tag (default: main)")
    add_cache_dir(parser)


def main(args: argparse.Namespace) -> int:
    if not is_hub_id(args.repo):
        raise WeightmillError(f"{args.repo} is not a hub id, which reads like owner/model.")
    pins, old = cache_of(args).folder("pins"), None
    with suppress(WeightmillError):  # a damaged pin is what this command mends
        old = read_pin(args.repo, args.revision, pins)
    new = ask_hub(args.repo, args.revision)
    doubt(HubOrigin(args.repo, new.commit), new.files)
    if new != old:
        write_pin(args.repo, args.revision, pins, new)
    was = f", and was {old.commit}" if old and old.commit != new.commit else ""
    print(f"{args.repo} {args.revision} is commit {new.commit}{was}")
    return 0
