"""A release in the real Ollama: it must load, and get the prompts of the source's template."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.source import gguf_files
from weightmill.release.facts import MODELFILE
from weightmill.release.ollama.chats import CHATS
from weightmill.release.ollama.jinja import Template
from weightmill.release.ollama.modelfile import IMPORT, adds_bos, template_of
from weightmill.release.ollama.pattern import SYSTEM, Inexpressible
from weightmill.release.ollama.prompts import difference
from weightmill.runtime import llama_cpp
from weightmill.runtime.ollama import PROGRAM, Ollama, serving
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.reference import require_program

NAME, JOIN = "release", "llama-gguf-split"


def imported(folder: Path) -> dict[str, Path | None]:
    """Each file that the Modelfile names, with that file or the first of its pieces.

    Ollama would download any other name, or read any path, so none of them is let through to it.
    """
    text = (folder / MODELFILE).read_text("utf-8-sig", errors="replace")
    visible = "".join(c for c in text if c.isprintable() or c in "\n\t")
    present = {file.name: file for file in folder.iterdir() if file.is_file()}
    for file in list(present.values()):
        present.setdefault(f"{file.name.rpartition('-00001-of-')[0]}.gguf", file)
    lines = IMPORT.findall(visible)
    names = {line.removeprefix("FROM ./"): line.startswith("FROM ./") for line in lines}
    return {name: present.get(name) if is_local else None for name, is_local in names.items()}


def check_ollama(
    folder: Path, model: GgufModel, fields: Mapping[str, Any], task: str, system: str | None
) -> Finding:
    """`model` and its `fields` are the source's, and `system` is the setting."""
    require_program(PROGRAM, "Ollama, for example from conda-forge")
    files = {name: file for name, file in imported(folder).items() if file}
    if not files or len(files) < len(imported(folder)):
        return Finding([f"{MODELFILE} names something that is not in the folder"])
    try:
        template = template_of(model, fields) if task == "generate" else None
    except Inexpressible as reason:
        return Finding([f"there should be no {MODELFILE}: {reason}"])
    with TemporaryDirectory(prefix="weightmill-") as name, ExitStack() as stack:
        scratch = Path(name)
        for own, file in files.items():
            _place(file, scratch / own)
        (scratch / MODELFILE).write_bytes((folder / MODELFILE).read_bytes())
        try:
            ollama = stack.enter_context(serving(scratch))
        except OSError as error:
            raise NotRun(str(error)) from None
        _create(ollama, scratch / MODELFILE)
        _load(ollama, task)
        if template is None:
            return Finding([], {"conversations": 0})
        first = scratch / next(iter(files))
        faults = [*_prompt_faults(ollama, template, system)]
        faults = faults or [*_bos_faults(ollama, first, adds_bos(model.architecture, fields))]
    return Finding(faults, {"conversations": len(CHATS)})


def _place(file: Path, place: Path) -> None:
    """As the card says: pieces are joined."""
    if len(gguf_files(file)) == 1:
        place.symlink_to(file.absolute())
        return
    if file.name == place.name:
        raise WeightmillError(
            f"{MODELFILE} names a piece of a split file, which Ollama cannot load"
        )
    require_program(JOIN, "llama.cpp")
    line = [JOIN, "--merge", str(file.absolute()), str(place)]
    if subprocess.run(line, capture_output=True, check=False).returncode != 0:
        raise WeightmillError(f"{JOIN} cannot join the pieces of {place.name}")


def _create(ollama: Ollama, modelfile: Path) -> None:
    try:
        ollama.create(NAME, modelfile)
    except WeightmillError as failure:
        if "no space left" in str(failure):
            raise NotRun("there is no room for Ollama's copy of the model. Set TMPDIR.") from None
        raise


def _load(ollama: Ollama, task: str) -> None:
    """Ollama's llama.cpp is older than the one that judges the file in the other checks."""
    try:
        if task == "embed":
            ollama.embed(NAME, "The mill turns.")
        else:
            ollama.chat(NAME, ())
    except WeightmillError as failure:
        raise NotRun(f"this Ollama cannot load the model, and may be too old. {failure}") from None


def _prompt_faults(ollama: Ollama, template: Template, system: str | None) -> Iterator[str]:
    """A download's own system prompt is taken as it is, if none is known."""
    system = system or ollama.ask("/api/show", {"model": NAME}).get("system")
    asked = [replace(chat, now=datetime.now()) for chat in CHATS]
    opening = ((SYSTEM, system),) if system else ()
    meant = [
        chat if chat.messages[0][0] == SYSTEM else replace(chat, messages=opening + chat.messages)
        for chat in asked
    ]
    for chat, wanted in zip(asked, template.prompts(meant), strict=True):
        made = ollama.prompt(NAME, chat.messages)
        if wanted is None:
            yield f"the source's template refuses {_described(chat.messages)}"
        elif made != wanted:
            yield f"for {_described(chat.messages)}, {difference(made, wanted)}"


def _bos_faults(ollama: Ollama, file: Path, is_added: bool) -> Iterator[str]:
    """Ollama shows no ids, but it counts them."""
    require_program(llama_cpp.TOKENIZE, "llama.cpp")
    text = ollama.prompt(NAME, CHATS[0].messages)
    wanted = len(llama_cpp.tokenize(file, text, framed=False)) + is_added
    found = ollama.chat(NAME, CHATS[0].messages).get("prompt_eval_count")
    if found != wanted:
        yield f"Ollama gives the model {found} tokens for a prompt of {wanted}, BOS included"


def _described(messages: Sequence[tuple[str, str]]) -> str:
    has_system = messages[0][0] == SYSTEM
    return f"{len(messages) - has_system} turns{' after a system message' if has_system else ''}"
