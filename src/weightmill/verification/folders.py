"""What every folder target must hold: true checksums, and shards that the library opens."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from weightmill.errors import WeightmillError
from weightmill.layout import Folder, Piece
from weightmill.sources.checkpoints.files import read_any_json, reading
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.recipes.tensor import Stored
from weightmill.verification.checks import Finding
from weightmill.verification.fields import field_faults

SUMS = "SHA256SUMS"
# What Snakemake, git and a download from the hub add to a folder.
LEFT_BY_TOOLS = (".snakemake_timestamp", ".git", ".gitattributes", ".cache")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def starts_with(path: Path, magic: bytes) -> bool:
    if path.is_dir():
        return False
    with reading(path) as (file, _):
        return file.read(len(magic)) == magic


def files_in(folder: Path) -> set[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {name.as_posix() for name in names if name.parts[0] not in LEFT_BY_TOOLS}


def check_sums(folder: Path) -> Finding:
    present = files_in(folder)
    if SUMS not in present:
        return Finding([f"{SUMS} is missing"])
    present.remove(SUMS)
    listed = {line[66:]: line[:64] for line in (folder / SUMS).read_text("utf-8").splitlines()}
    faults = [f"{name} is missing" for name in sorted(listed.keys() - present)]
    faults += [f"{name} is not in {SUMS}" for name in sorted(present - listed.keys())]
    faults += [
        f"{name} does not have the checksum that {SUMS} gives"
        for name in sorted(present & listed.keys())
        if sha256(folder / name) != listed[name]
    ]
    size = sum((folder / name).stat().st_size for name in present)
    return Finding(faults, {"files": len(present), "bytes": size})


def read_shard(path: Path) -> dict[str, Stored]:
    """Tensors that can be streamed, from a file that the safetensors library reads alike."""
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            listed = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
            written_by = (file.metadata() or {}).get("format", "pt")
    except (SafetensorError, OSError) as error:
        raise WeightmillError(f"the safetensors library cannot open {path.name}: {error}") from None
    if written_by not in ("pt", "mlx"):  # transformers 4 takes the others to be laid out otherwise
        raise WeightmillError(f"{path.name} gives its format as {written_by!r:.40}, not 'pt'")
    tensors = read_header(path)
    if listed != {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}:
        raise WeightmillError(f"the safetensors library finds other tensors in {path.name}")
    return tensors


def document_faults(folder: Path, layout: Folder, harmless: str) -> Iterator[str]:
    """Holds every key of the layout's JSON files, but for those that match `harmless`."""
    files: dict[str, Sequence[Piece]] = {name: [data] for name, data in layout.small_files.items()}
    files |= {name: pieces for batch in layout.batches for name, pieces in batch.files.items()}
    for name, pieces in files.items():
        literal = [piece for piece in pieces if isinstance(piece, bytes)]
        if not name.endswith(".json") or len(literal) < len(pieces):
            continue
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif (folder / name).read_bytes() != (data := b"".join(literal)):
            yield from json_faults(folder / name, json.loads(data), harmless)


def json_faults(path: Path, expected: Any, harmless: str = "(?!)") -> Iterator[str]:
    documents = (expected, read_any_json(path))
    wanted, held = (each if isinstance(each, Mapping) else {"list": each} for each in documents)
    return field_faults(f"in {path.name},", wanted, held, harmless)


def differing_keys(what: str, found: object, expected: Mapping[str, object]) -> Iterable[str]:
    """A fault for each key that a JSON object lacks, or holds with another value."""
    held = found if isinstance(found, Mapping) else {}
    for key, value in expected.items():
        if held.get(key) != value:
            yield f"{what} gives {key} as {held.get(key)!r:.80}, not {value!r:.80}"
