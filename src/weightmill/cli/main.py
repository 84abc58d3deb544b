"""The weightmill command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from weightmill import __version__
from weightmill.errors import WeightmillError, explain

COMMANDS = {
    "build": "run the workflow, with Snakemake's targets and flags",
    "inspect": "describe a checkpoint or any output",
    "run": "generate text from a .pap or an ncnn graph",
    "verify": "check any file of a format that weightmill writes against its source",
    "diff": "compare two checkpoints or outputs",
    "reproduce": "rebuild what a provenance file describes, and compare the bytes",
    "refresh": "resolve a hub model's revision afresh",
    "gc": "show the size of the cache, and clear it",
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        status = _run(words)
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as head has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (WeightmillError, OSError) as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _run(words: list[str]) -> int:
    if words[:1] == ["build"]:  # whose arguments are Snakemake's
        from weightmill.cli.build import main as build

        return build(words[1:])
    parser = argparse.ArgumentParser(prog="weightmill", description="Make for model weights.")
    parser.add_argument("--version", action="version", version=f"weightmill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if words[:1] == [name]:  # the others' imports would only slow this one
            module = importlib.import_module(f"weightmill.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(words)
    return int(args.main(args))
