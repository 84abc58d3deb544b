"""What was published: enough to tell from `stat` that an output is as we left it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from weightmill.store.atomic import read_record, write_record
from weightmill.store.checksums import SUMS, parse_checksums
from weightmill.store.signatures import Signature, signature
from weightmill.workflow.build import beside

NAME = "receipt.json"
# Snakemake touches a job's outputs just after it ends. A receipt touched later vouches for nothing.
LONGEST_WAIT_NS = 30 * 10**9


@dataclass(frozen=True)
class Receipt:
    key: str  # the plan's
    content_key: str  # of a file target's bytes alone
    sha256: str  # of the file, or of a folder's SHA256SUMS
    tools: dict[str, str]
    summary: str  # the line that ends a run
    names: list[str]  # of all its files and of those beside it, from the output's folder
    signatures: dict[str, Signature | None] = field(default_factory=dict)  # once published
    time_ns: int = 0


def receipt_of(output: Path) -> Path:
    return beside(output, ".steps") / NAME


def read_receipt(path: Path) -> Receipt | None:
    try:
        return Receipt(**read_record(path))
    except TypeError:  # missing, damaged, or another release's
        return None


def changed_files(receipt: Receipt, output: Path) -> list[str]:
    """Snakemake touches the outputs and then the receipt, so a later ctime is someone's write."""
    witness = signature(receipt_of(output))
    touched = witness[3] if witness and witness[3] <= receipt.time_ns + LONGEST_WAIT_NS else 0
    changed = []
    for name, was in receipt.signatures.items():
        now = signature(os.path.join(output.parent, name))
        if not (now and was and (now == was or (now[:2] == was[:2] and now[3] <= touched))):
            changed.append(name)
    return changed


def intact_files(output: Path) -> dict[str, str]:
    """The SHA-256 of each file of a published folder that nothing has touched."""
    old = read_receipt(receipt_of(output)) if output.is_dir() else None
    changed = {name.partition("/")[2] for name in changed_files(old, output)} if old else {SUMS}
    if old is None or SUMS in changed:
        return {}
    listed = parse_checksums((output / SUMS).read_bytes()) | {SUMS: old.sha256}
    return {name: sha256 for name, sha256 in listed.items() if name not in changed}


def renew(output: Path, most_bytes: int) -> bool:
    """Hash files that were only linked or touched, and vouch for them again if they are sound."""
    from weightmill.store.link import sha256_of  # which publishing, in a hurry, does without

    path = receipt_of(output)
    if (receipt := read_receipt(path)) is None or not (changed := changed_files(receipt, output)):
        return False
    now = {name: signature(output.parent / name) for name in receipt.names}
    sums = {output.name: receipt.sha256}
    if (output / SUMS).is_file() and sha256_of(output / SUMS) == receipt.sha256:
        listed = parse_checksums((output / SUMS).read_bytes()) | {SUMS: receipt.sha256}
        sums = {f"{output.name}/{name}": sha256 for name, sha256 in listed.items()}
    sizes = [known[1] for name in changed if name in sums and (known := now[name])]
    if len(sizes) < len(changed) or sum(sizes) > most_bytes:
        return False
    if any(sha256_of(output.parent / name) != sums[name] for name in changed):
        return False
    write_record(path, vars(replace(receipt, signatures=now)))
    return True
