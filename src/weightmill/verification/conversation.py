"""A conversation as a chat template renders it.

A template is a program that came with a checkpoint. Jinja's sandbox keeps it from Python, and a
process of its own bounds its time and memory. Run as a script, this file is that process.
"""

import json
import re
import resource
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any, NoReturn

MOST_SECONDS = 3  # of the processor
MOST_BYTES = 512 << 20
LONGEST_TEXT = 100_000
TURNS = (
    ("system", "You keep the books of a mill."),
    ("user", "How many sacks came in today?"),
    ("assistant", "Twelve: 7 of wheat and 5 of rye."),
    ("user", "Merci ! Write that as Python:\n\n    sacks = ..."),
)


class Unrenderable(Exception):
    pass


def rendered(template: str, tokens: Mapping[str, str]) -> str:
    """`tokens` are the special tokens by role, such as bos."""
    named = {f"{role}_token": text for role, text in sorted(tokens.items())}
    return _in_a_process(json.dumps([template, named]))


@cache
def _in_a_process(request: str) -> str:
    # With -P, the modules beside this file do not hide the standard library's.
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, input=request.encode(), capture_output=True, check=False)
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise Unrenderable(f"{said[-1]:.200}" if said else f"it took over {MOST_SECONDS} s")
    return done.stdout.decode()


def _render(source: str, tokens: Mapping[str, str]) -> str:
    """With the options and helpers that transformers gives a template."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = as_json
    environment.globals.update(raise_exception=refuse, strftime_now=date(2024, 5, 6).strftime)
    # This tag marks the assistant's text for training, and renders as its content.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    template = environment.from_string(source)
    messages = [{"role": role, "content": text} for role, text in TURNS]
    in_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]
    # Some templates take no system turn, and a multimodal one may take content only in parts.
    for turns in (messages, messages[1:], in_parts, in_parts[1:]):
        with suppress(TemplateError, TypeError):
            text = template.render(messages=turns, add_generation_prompt=True, **tokens)
            if TURNS[1][1] in text:
                return text
    return template.render(messages=messages, add_generation_prompt=True, **tokens)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    with suppress(ValueError, OSError):  # macOS sets no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    result = _render(*json.load(sys.stdin))
    if len(result) > LONGEST_TEXT:
        sys.exit(f"it gives more than {LONGEST_TEXT:,} characters")
    sys.stdout.buffer.write(result.encode())
