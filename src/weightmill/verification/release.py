"""A release: its checksums, its table and Modelfile, and each GGUF file by that format's checks."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.header import read_header
from weightmill.formats.gguf.imatrix import importance_of, read_matrix
from weightmill.formats.gguf.source import gguf_files
from weightmill.formats.gguf.write import source_model
from weightmill.gguf_types import GGUF_DTYPES, is_fitted, label
from weightmill.release.facts import CARD, MATRIX, MODELFILE, TABLE, TEMPLATE
from weightmill.release.ollama.modelfile import modelfile
from weightmill.release.tasks import plain_fields, task_of
from weightmill.settings import Settings
from weightmill.verification.checks import Finding, Plan, Recognised
from weightmill.verification.folders import check_sums
from weightmill.verification.gguf import model as gguf_checks
from weightmill.verification.ollama import check_ollama, imported
from weightmill.verification.source import Rederived

_FIRST_PIECE = re.compile(r"(?s).*?(-FIT)?-([\w.]+?)(?:-00001-of-[0-9]{5})?\.gguf")
_DTYPES = {label(dtype): dtype for dtype in GGUF_DTYPES}


def recognise(path: Path, settings: Settings) -> Recognised | None:
    models = _models(path) if path.is_dir() else {}
    template = {"chat_template": str(path / TEMPLATE)} if (path / TEMPLATE).is_file() else {}
    is_ours = (path / TABLE).exists()  # Another's folder may hold any template beside its files.
    shown = {"quants": tuple(models.values()), **(template if is_ours else {})}
    return Recognised("release", shown) if models else None


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    """A file's checks are named after its type, as in `Q4_K_M logits`."""
    models, source = _models(path), source_model(sources, settings)
    fields = plain_fields(source)
    task = task_of(fields, source.architecture)[0]

    def files() -> Finding:
        owed = [] if sources.foreign else [CARD, TABLE]
        if owed and modelfile(source, fields, task, None).refusal is None:
            owed.append(MODELFILE)
        missing = [f"{name} is missing" for name in owed if not (path / name).exists()]
        return Finding([*_faults(path, models, settings), *missing])

    def matrix() -> Finding:
        """Both readers refuse what is wrong with it."""
        return Finding([], {"entries": len(importance_of(read_matrix(path / MATRIX), source))})

    checks: dict[str, Callable[[], Finding]] = {
        "checksums": partial(check_sums, path),
        "files": files,
    }
    for file, dtype in models.items():
        own = gguf_checks.plan(file, sources, replace(settings, dtype=dtype))
        checks |= {f"{label(dtype)} {name}": check for name, check in own.items()}
    for file in sorted(set(path.glob("mmproj-*-F16.gguf")) - set(models)):
        own = gguf_checks.projector_plan(file, sources, replace(settings, dtype="f16"))
        checks |= {f"projector {name}": check for name, check in own.items()}
    if (path / MATRIX).exists():
        checks["imatrix"] = matrix
    if (path / MODELFILE).exists():
        checks["ollama"] = partial(check_ollama, path, source, fields, task, settings.system)
    return checks


def _models(folder: Path) -> dict[Path, str]:
    """The first piece of each model, and the type that its name gives."""
    named = {file: _named_type(file) for file in sorted(folder.glob("*.gguf"))}
    typed = {file: dtype for file, dtype in named.items() if dtype}
    others = {file: dtype for file, dtype in typed.items() if not file.name.startswith("mmproj-")}
    return others or typed


def _named_type(file: Path) -> str | None:
    found = _FIRST_PIECE.fullmatch(file.name)
    if found is None:
        return None
    # A model's name may end in FIT too. If the header is damaged, its checks will say how.
    with suppress(WeightmillError):
        if found[1] and gguf_checks.FITTED in read_header(file).fields:
            return f"fit-{_DTYPES.get(found[2], found[2].lower())}"
    return _DTYPES.get(found[2])


def _faults(folder: Path, models: Mapping[Path, str], settings: Settings) -> Iterator[str]:
    for dtype in settings.quants:
        if (count := list(models.values()).count(dtype)) != 1:
            yield f"there are {count} files of type {label(dtype)}"
    for file, dtype in models.items():
        found = gguf_checks.recognise(file, settings)
        if found is None or not (is_fitted(dtype) or found.settings["dtype"] == dtype):
            yield f"{file.name} is not of the type in its name"
    if (folder / TABLE).exists():
        lines = (folder / TABLE).read_text("utf-8", errors="replace").split("\n")
        rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        listed = {row.get("file"): row.get("bytes") for row in rows}
        for file in models:
            size = sum(piece.stat().st_size for piece in gguf_files(file) if piece.exists())
            if listed.pop(file.name, None) != str(size):
                yield f"{TABLE} does not list {file.name} with its {size} bytes"
        yield from (f"{TABLE} lists {name!r:.80}, which is missing" for name in listed)
    if (folder / MODELFILE).exists():
        absent = (name for name, file in imported(folder).items() if file is None)
        yield from (f"{MODELFILE} names {name:.80}, which is missing" for name in absent)
