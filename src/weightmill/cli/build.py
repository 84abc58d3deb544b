"""`weightmill build`: Snakemake, on the workflow that this package carries."""

import re
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from weightmill.cli.display import Display
from weightmill.cli.launch import GO_ON, launch
from weightmill.errors import WeightmillError
from weightmill.settings import Config
from weightmill.targets import TARGETS

HELP = """usage: weightmill build [TARGET ...] [FLAG ...] [--config KEY=VALUE ...]

Run the workflow in the current folder.

flags:
  -n    say what would be built, and why
  -f    build the targets again
  -j N  use N cores (default: all)
  -v    show Snakemake's log
  `snakemake --help` lists the others.

targets:
{targets}
  output/<target>.verify.json
  output/<target>.steps/plan.json
  sheet

settings:
{settings}

example:
  weightmill build output/model.gguf --config source=./my-model dtype=q4_k_m"""
SETTINGS = [field.name for field in fields(Config)]
SWITCHES = re.compile(r"-[nfFkpv]+")  # which may be written together
SHOW_THE_LOG = {"--verbose", "--printshellcmds", "--debug-dag", "--lint"}
DRY = {"--dry-run", "--dryrun"}


def main(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(_help())
        return 0
    _check_form(arguments)
    switches = "".join(filter(SWITCHES.fullmatch, arguments))
    is_verbose = bool({"v", "p"} & set(switches) or SHOW_THE_LOG & set(arguments))
    # To Snakemake, -v is --version.
    words = [word.replace("v", "") if SWITCHES.fullmatch(word) else word for word in arguments]
    display = Display(has_bar=sys.stderr.isatty() and not is_verbose)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    results: list[str] = []
    try:
        outcome = launch(
            [word for word in words if word != "-"],
            (lambda new: results.extend(e["text"] for e in new if e["kind"] == "result"))
            if is_verbose
            else display.show,
            _working_folder(words),
            hides_log=not is_verbose,
            hides_output="n" in switches or bool(DRY & set(words)),
        )
    except KeyboardInterrupt:
        display.say(f"error: interrupted. {GO_ON}")
        return 128 + signal.SIGINT
    display.close()
    if not (outcome.status or "n" in switches or DRY & set(words)):
        results += [f"{word}: ready" for word in words if ".steps/" in word and "=" not in word]
    if not (display.said or outcome.errors):  # such as --report, which says its own few lines
        print(outcome.log, end="", file=sys.stderr)
    for line in (*results, *outcome.errors):
        display.say(line)
    return outcome.status


def _check_form(arguments: Sequence[str]) -> None:
    """Refuse settings given as flags or as targets, and targets given as settings."""
    targets: list[str] = []
    settings, others, faults = [], [], []
    words, flag = iter(arguments), None
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--") and (setting := name[2:].replace("-", "_")) in SETTINGS:
            settings.append(f"{setting}={value if equals else next(words, '...')}")
            faults.append(f"{setting} is a setting, not a flag")
            flag = None
        elif word.startswith("-"):
            flag = word
            others += [word] if word not in ("--config", "-C") else []
        elif flag in ("--config", "-C"):
            (settings if equals else targets).append(word)
            faults += [] if equals else ["Targets come before --config"]
        elif equals and name in SETTINGS:
            settings.append(word)
            faults.append("Settings come after --config")
        else:
            (others if flag else targets).append(word)
    if faults:
        right = [*targets, *others, *(["--config", *settings] if settings else [])]
        raise WeightmillError(f"{faults[0]}: weightmill build {shlex.join(right)}")


def _working_folder(words: Sequence[str]) -> Path:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word in ("-d", "--directory"):
            return Path(following)
        if word.startswith("--directory="):
            return Path(word.partition("=")[2])
    return Path()


def _help() -> str:
    from weightmill.configuration.values import settings_help

    targets = "\n".join(f"  output/{name}" for name in TARGETS)
    return HELP.format(targets=targets, settings=settings_help())
