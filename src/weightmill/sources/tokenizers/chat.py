"""Conversations as a chat template renders them, with what transformers gives a template.

A template is a program that came with a checkpoint. Jinja's sandbox keeps it from Python, and a
process of its own bounds its time and memory. Run as a script, this file is that process.
"""

import json
import re
import resource
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

MOST_SECONDS = 3  # of the processor
MOST_BYTES = 512 << 20
LONGEST_TEXT = 100_000
QUESTION = "How many sacks came in today?"
TURNS = (
    ("system", "You keep the books of a mill."),
    ("user", QUESTION),
    ("assistant", "Twelve: 7 of wheat and 5 of rye."),
    ("user", "Merci ! Write that as Python:\n\n    sacks = ..."),
)
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Unrenderable(Exception):
    """Its text says why a template gave no prompt."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # such as tools or enable_thinking
    now: str = "2024-05-06T07:08:09"  # what strftime_now formats, so no result holds the real time


def render(
    template: str, tokens: Mapping[str, str], conversations: Sequence[Conversation]
) -> list[str | Unrenderable]:
    """For each conversation its prompt, or why the template refuses it, all from one process.

    `tokens` are `Vocabulary.named_tokens`. Raises `Unrenderable` if the template does not compile,
    or passes the limits.
    """
    request = json.dumps([template, dict(tokens), [asdict(each) for each in conversations]])
    return [text if ok else Unrenderable(text) for ok, text in json.loads(_in_a_process(request))]


def example_prompt(template: str, tokens: Mapping[str, str]) -> str:
    """TURNS, in the first form that the template takes."""
    messages = [{"role": role, "content": text} for role, text in TURNS]
    in_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]
    # Some templates take no system turn, and a multimodal one may take content only in parts.
    forms = [Conversation(turns) for turns in (messages, messages[1:], in_parts, in_parts[1:])]
    results = render(template, tokens, forms)
    result = next((r for r in results if isinstance(r, str) and QUESTION in r), results[0])
    if isinstance(result, Unrenderable):
        raise result
    return result


@lru_cache(maxsize=16)
def _in_a_process(request: str) -> bytes:
    # With -P, the modules beside this file do not hide the standard library's.
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, input=request.encode(), capture_output=True, check=False)
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise Unrenderable(f"{said[-1]:.200}" if said else f"it took over {MOST_SECONDS} s")
    return done.stdout


def _compiled(source: str) -> Any:
    from jinja2 import TemplateError, TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def as_json(
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = as_json
    environment.globals["raise_exception"] = refuse
    # This tag marks the assistant's text for training, and renders as its content.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        sys.exit(f"line {error.lineno}: {error.message}")


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    for key in _REASONING:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _answers(
    source: str, tokens: Mapping[str, str], conversations: list[dict[str, Any]]
) -> Iterator[tuple[bool, str]]:
    template = _compiled(source)
    for conversation in (Conversation(**fields) for fields in conversations):
        variables = {
            "tools": None,
            "documents": None,
            "strftime_now": datetime.fromisoformat(conversation.now).strftime,
            **tokens,
            **conversation.variables,
            "messages": list(map(_message, conversation.messages)),
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            text = template.render(variables)
        except MemoryError:
            sys.exit(f"it takes over {MOST_BYTES >> 20} MiB")
        except Exception as error:  # A template can raise whatever its operators do.
            yield False, f"{type(error).__name__}: {error!s:.200}"
        else:
            if len(text) > LONGEST_TEXT:
                sys.exit(f"it gives more than {LONGEST_TEXT:,} characters")
            yield True, text


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    with suppress(ValueError, OSError):  # macOS sets no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    json.dump(list(_answers(*json.load(sys.stdin))), sys.stdout)
