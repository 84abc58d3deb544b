"""Hashing the source tensors that a layout reads."""

from weightmill.progress import Progress
from weightmill.store.digests import digest_file
from weightmill.store.signatures import Signature, changed_during_build, signature
from weightmill.workflow.build import Build
from weightmill.workflow.inventory import Inventory


def signature_of(inventory: Inventory, path: str) -> Signature:
    """As it was when the source was checked, or as it is if it has been downloaded since."""
    known = inventory.signatures.get(path) or signature(path)
    if known is None:
        raise changed_during_build(path)
    return known


def hash_tensors(build: Build, batch: int, threads: int = 1) -> None:
    inventory: Inventory = build.load("inventory")
    paths = inventory.batches[batch]
    total = sum(length for path in paths for _, length in inventory.extents[path])
    progress = Progress(f"{build.request.shown}: hashing the source", total)
    for path in paths:
        known = signature_of(inventory, path)
        digest_file(build.cache, path, known, inventory.extents[path], threads, progress)
