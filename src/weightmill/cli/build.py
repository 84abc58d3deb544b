"""`weightmill build`: Snakemake, on the workflow that this package carries."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from weightmill.workflow_files import WORKFLOW

HELP = """usage: weightmill build -j CORES [TARGET ...] [FLAG ...] [--config KEY=VALUE ...]

Run the workflow in the current folder. `snakemake --help` lists the flags.

targets:
{targets}
  output/<target>.verify.json
  sheet

settings:
{settings}

example:
  weightmill build -j8 output/model.gguf --config source=./my-model dtype=q8"""


def snakemake_command(arguments: Sequence[str]) -> list[str]:
    words = list(arguments)
    for index, word in enumerate(words[1:], 1):
        # `--profile slurm` names the shipped profile, unless there is such a folder here.
        shipped = WORKFLOW / "profiles" / word.removeprefix("profiles/")
        is_profile = words[index - 1] in ("--profile", "--workflow-profile")
        if is_profile and shipped.is_dir() and not os.path.exists(word):
            words[index] = str(shipped)
    # With -m alone, a file such as random.py in the user's folder would shadow a module.
    python = [sys.executable, "-P", "-m", "snakemake"]
    return [*python, *words, "--snakefile", str(WORKFLOW / "Snakefile")]


def become_snakemake(arguments: Sequence[str]) -> NoReturn:
    if {"-h", "--help"} & set(arguments):
        print(_help())
        sys.exit(0)
    command = snakemake_command(arguments)
    os.execv(command[0], command)


def _help() -> str:
    from textwrap import fill, indent

    from weightmill.configuration.values import schema
    from weightmill.targets import TARGETS

    targets = "\n".join(f"  output/{name}" for name in TARGETS)
    return HELP.format(
        targets=targets, settings=indent(fill(", ".join(schema()["properties"])), "  ")
    )
