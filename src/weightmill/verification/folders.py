"""What every folder target must hold: true checksums, and shards that the library opens."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.recipes.tensor import Stored
from weightmill.verification.checks import Finding

SUMS = "SHA256SUMS"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> set[str]:
    """Without the marker that Snakemake leaves in a folder output."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in paths} - {".snakemake_timestamp"}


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
    except (SafetensorError, OSError) as error:
        raise WeightmillError(f"the safetensors library cannot open {path.name}: {error}") from None
    tensors = read_header(path)
    if listed != {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}:
        raise WeightmillError(f"the safetensors library finds other tensors in {path.name}")
    return tensors


def differing_keys(what: str, found: object, expected: Mapping[str, object]) -> Iterable[str]:
    """A fault for each key that a JSON object lacks, or holds with another value."""
    held = found if isinstance(found, Mapping) else {}
    for key, value in expected.items():
        if held.get(key) != value:
            yield f"{what} gives {key} as {held.get(key)!r:.80}, not {value!r:.80}"
