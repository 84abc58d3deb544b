"""A release: its checksums, its table and Modelfile, and each GGUF file by that format's checks."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from weightmill.formats.gguf import verify as gguf_checks
from weightmill.formats.gguf.imatrix import FILE_NAME, importance_of, read_matrix
from weightmill.formats.gguf.source import gguf_files
from weightmill.formats.gguf.write import source_model
from weightmill.gguf_types import GGUF_DTYPES, label
from weightmill.release.facts import CARD, MODELFILE, TABLE
from weightmill.settings import Settings
from weightmill.verification.checks import Finding, Plan, Recognised
from weightmill.verification.folders import check_sums
from weightmill.verification.source import Rederived

LIBRARIES = ("gguf", "jinja2", "tokenizers", "sentencepiece", "torch", "transformers")
PROGRAMS = ("llama-tokenize", "llama-results", "llama-embedding", "llama-completion")
_FIRST_PIECE = re.compile(r".*-(\w+?)(?:-00001-of-[0-9]{5})?\.gguf", re.DOTALL)
_DTYPES = {label(dtype): dtype for dtype in GGUF_DTYPES}


def recognise(path: Path, settings: Settings) -> Recognised | None:
    models = _models(path) if path.is_dir() else {}
    return Recognised("release", {"quants": tuple(models.values())}) if models else None


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    """A file's checks are named after its type, as in `Q4_K_M logits`."""
    models = _models(path)
    checks: dict[str, Callable[[], Finding]] = {
        "checksums": partial(check_sums, path),
        "files": lambda: Finding(list(_faults(path, models, settings, sources.foreign))),
    }
    for file, dtype in models.items():
        own = gguf_checks.plan(file, sources, replace(settings, dtype=dtype))
        checks |= {f"{label(dtype)} {name}": check for name, check in own.items()}
    for file in sorted(set(path.glob("mmproj-*-F16.gguf")) - set(models)):
        own = gguf_checks.projector_plan(file, sources, replace(settings, dtype="f16"))
        checks |= {f"projector {name}": check for name, check in own.items()}
    if (path / FILE_NAME).exists():
        checks["imatrix"] = partial(_check_matrix, path / FILE_NAME, sources, settings)
    return checks


def _models(folder: Path) -> dict[Path, str]:
    """The first piece of each model, and the type that its name gives."""
    names = {file: _FIRST_PIECE.fullmatch(file.name) for file in sorted(folder.glob("*.gguf"))}
    typed = {file: _DTYPES[m[1]] for file, m in names.items() if m and m[1] in _DTYPES}
    others = {file: dtype for file, dtype in typed.items() if not file.name.startswith("mmproj-")}
    return others or typed


def _faults(
    folder: Path, models: Mapping[Path, str], settings: Settings, is_foreign: bool
) -> Iterator[str]:
    for dtype in settings.quants:
        if (count := list(models.values()).count(dtype)) != 1:
            yield f"there are {count} files of type {label(dtype)}"
    for file, dtype in models.items():
        found = gguf_checks.recognise(file, settings)
        if found is None or found.settings["dtype"] != dtype:
            yield f"{file.name} is not of the type in its name"
    if not is_foreign:
        yield from (
            f"{n} is missing" for n in (CARD, TABLE, MODELFILE) if not (folder / n).exists()
        )
    if (folder / TABLE).exists():
        rows = csv.DictReader(_lines(folder / TABLE), delimiter="\t", quoting=csv.QUOTE_NONE)
        listed = {row.get("file"): row.get("bytes") for row in rows}
        for file in models:
            size = sum(piece.stat().st_size for piece in gguf_files(file) if piece.exists())
            if listed.pop(file.name, None) != str(size):
                yield f"{TABLE} does not list {file.name} with its {size} bytes"
        yield from (f"{TABLE} lists {name!r:.80}, which is missing" for name in listed)
    if (folder / MODELFILE).exists():
        named = [line[7:] for line in _lines(folder / MODELFILE) if line.startswith("FROM ./")]
        present = {file.name for file in folder.iterdir()}
        yield from (
            f"{MODELFILE} names {n:.80}, which is missing" for n in named if n not in present
        )


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8", errors="replace").split("\n")


def _check_matrix(path: Path, sources: Rederived, settings: Settings) -> Finding:
    """Both readers refuse what is wrong with it."""
    entries = importance_of(read_matrix(path), source_model(sources, settings))
    return Finding([], {"entries": len(entries)})
