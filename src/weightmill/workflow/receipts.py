"""What was published, and from what: enough to tell from `stat` that there is nothing to do."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from blake3 import blake3

from weightmill.store.atomic import read_record, write_record
from weightmill.store.signatures import Signature, signature
from weightmill.workflow.build import beside

WHOLE = ""  # the name of a file target's one file
LARGEST_HEADER_BYTES = 100 << 20


@dataclass(frozen=True)
class Receipt:
    output: str  # its path, as the run spelled it
    fingerprint: str
    watched: dict[str, str]  # the `state` of each input
    headers_only: bool
    key: str
    sha256: str  # of the file, or of a folder's SHA256SUMS
    files: dict[str, str]  # the SHA-256 of each, by name inside the output
    batches: dict[str, list[str]]  # a folder's files, by the key of the job that made them
    tools: dict[str, str]
    run: str
    signatures: dict[str, Signature | None] = field(default_factory=dict)  # by name in `files`
    # Those of the files beside the output. None until the run that published it has ended.
    sidecars: dict[str, Signature | None] | None = None


def read_receipt(path: str | Path) -> Receipt | None:
    record = read_record(Path(path))
    try:
        return Receipt(**record) if record else None
    except TypeError:  # another release's
        return None


def write_receipt(path: str | Path, receipt: Receipt) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_record(Path(path), vars(receipt))


def state(path: str, headers_only: bool) -> str:
    """A value that changes when the file or folder does."""
    try:
        if os.path.isdir(path):
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
            return blake3(ascii(names).encode()).hexdigest()
        if headers_only and path.endswith(".safetensors"):
            with open(path, "rb") as file:
                size = min(int.from_bytes(file.read(8), "little"), LARGEST_HEADER_BYTES)
                return f"{os.path.getsize(path)} {blake3(file.read(size)).hexdigest()}"
    except OSError:
        return "unreadable"
    return str(signature(path))


def inside(output: Path, name: str) -> str:
    return f"{output}/{name}" if name else str(output)


def strays(receipt: Receipt, output: Path) -> list[str]:
    """Shards that we did not write. Some runtimes load every one that they find."""
    if WHOLE in receipt.files or not output.is_dir():
        return []
    shards = (name for name in os.listdir(output) if name.endswith(".safetensors"))
    return [name for name in shards if name not in receipt.files]


def is_current(receipt: Receipt, fingerprint: str, output: Path) -> bool:
    return (
        receipt.sidecars is not None
        and receipt.fingerprint == fingerprint
        and all(state(path, receipt.headers_only) == was for path, was in receipt.watched.items())
        and all(signature(beside(output, end)) == was for end, was in receipt.sidecars.items())
        and all(signature(inside(output, name)) == was for name, was in receipt.signatures.items())
        and not strays(receipt, output)
    )


def sealed(receipt: Receipt, output: Path) -> Receipt:
    """The receipt with the signatures that the files have once Snakemake has touched them."""
    if WHOLE not in receipt.files:
        return replace(receipt, sidecars=_sidecars(output, ".provenance.json"))
    sidecars = _sidecars(output, ".sha256", ".provenance.json")
    now, before, witness = signature(output), receipt.signatures[WHOLE], sidecars[".sha256"]
    # Snakemake touches the output and then its checksum, so a later ctime is someone's write.
    if now is None or before is None or witness is None:
        return receipt
    if now[:2] != before[:2] or now[3] > witness[3]:
        return receipt
    return replace(receipt, signatures={WHOLE: now}, sidecars=sidecars)


def _sidecars(output: Path, *endings: str) -> dict[str, Signature | None]:
    return {ending: signature(beside(output, ending)) for ending in endings}
