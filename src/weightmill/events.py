"""What a run has to tell its user, passed from any job or node through one file."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

VARIABLE = "WEIGHTMILL_EVENTS"  # names the file. Whoever sets it shows what is posted.
Kind = Literal["note", "warning", "stage", "progress", "result", "current", "error"]
Event = dict[str, Any]


def post(kind: Kind, text: str, **details: object) -> bool:
    """Whether somebody will show it."""
    with suppress(KeyError, OSError):
        line = json.dumps({"kind": kind, "text": text, **details}).encode() + b"\n"
        descriptor = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND)
        try:
            return os.write(descriptor, line) == len(line)
        finally:
            os.close(descriptor)
    return False


def say(kind: Kind, text: str, **details: object) -> None:
    """Post a line, or print it if nobody would show it."""
    if not post(kind, text, **details):
        print(text, file=sys.stderr, flush=True)


def read(path: Path, start: int = 0) -> tuple[list[Event], int]:
    """The whole events from byte `start` on, and where they end."""
    with open(path, "rb") as file:
        file.seek(start)
        lines = file.read().split(b"\n")[:-1]
    found = []
    for line in lines:
        with suppress(ValueError):  # two nodes may append at once on a network file system
            found.append(json.loads(line))
    return found, start + sum(len(line) + 1 for line in lines)


def error_lines(found: list[Event]) -> list[str]:
    """Each message once: many jobs may meet one fault, and several targets one bad source."""
    outputs: dict[str, dict[str, None]] = {}
    for event in found:
        if event["kind"] == "error":
            outputs.setdefault(event["text"], {})[event.get("output", "")] = None
    return [
        ": ".join(filter(None, ["error", ", ".join(filter(None, names)), message]))
        for message, names in outputs.items()
    ]
