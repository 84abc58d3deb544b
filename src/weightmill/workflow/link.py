"""All that can still fail, done in `<target>.steps/linked` while the old output stands."""

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import Any

from weightmill.formats import provenance
from weightmill.progress import human_size
from weightmill.store.atomic import remove, replacing
from weightmill.store.blobs import Seal, intact, seal
from weightmill.store.checksums import SUMS, checksum_line, pack_checksums
from weightmill.store.segments import unpack_segment
from weightmill.store.space import forget
from weightmill.workflow import manifest, shards
from weightmill.workflow.build import Build
from weightmill.workflow.encoding import assemble
from weightmill.workflow.ownership import restore, set_aside
from weightmill.workflow.plan import Plan, read_plan


class _Folder:
    """The new output and the files beside it, as they will stand in the output's folder."""

    def __init__(self, build: Build, path: Path, old: manifest.Manifest | None) -> None:
        self.build, self.path = build, path
        self.files: dict[str, Seal] = {}
        self.published = old.files if old and not build.request.force else {}

    def place(self, name: str, content: Path | bytes, sha256: str = "") -> None:
        """A file that has not changed stays the same file."""
        sha256 = hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else sha256
        old, home = self.published.get(name), self.build.output.parent
        if old and old.sha256 == sha256 and intact(home, {name: old}):
            content = home / name
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        remove(path)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            try:
                os.link(content.resolve(), path)
            except OSError:  # a file system without hard links
                shutil.copyfile(content, path)
        self.files[name] = seal(path, sha256)

    @property
    def checksums(self) -> dict[str, str]:
        return {name.removeprefix(self.build.inside): it.sha256 for name, it in self.files.items()}


def link_output(build: Build, output: Path, threads: int) -> None:
    with build.locked(alone=True):
        restore(build)
        plan, linked = read_plan(build), build.steps / "linked"
        remove(linked)
        if old := manifest.read_manifest(build):
            gone = [names for key, names in old.batches.items() if key not in plan.batches]
            paths = [build.output.parent / name for names in gone for name in names]
            Thread(target=forget, args=[paths], daemon=True).start()
        with replacing(linked) as path:
            made = _link(build, plan, _Folder(build, path, old), threads)
            manifest.write_typed(path / manifest.NAME, made)
            manifest.check_inputs(made, build)
            set_aside(build)


def _link(build: Build, plan: Plan, folder: _Folder, threads: int) -> manifest.Manifest:
    ending, inside, name = build.load("ending"), build.inside, build.output.name
    closing, small_files = (
        [],
        {name: unpack_segment(text) for name, text in ending["files"].items()},
    )
    blobs = {key: assemble(build, plan, plan.by_key[key], threads) for key in plan.batches}
    for blob in blobs.values():
        for file, its_seal in blob.files.items():
            folder.place(inside + file, blob.path / file, its_seal.sha256)
    for file, data in small_files.items():
        assert isinstance(data, bytes)
        folder.place(inside + file, data)
    if ending["documents"]:
        closing = _write_documents(build, plan, ending["documents"], folder, threads)

    digests: dict[str, str] = {}
    for shard in plan.shards.values():
        digests |= shards.digests_of(build, shard, threads)
    origin = provenance.origin(
        build.target,
        replace(build.request.settings, accept=tuple(ending["accepted"])),
        provenance.with_digests(ending["inputs"], digests),
        folder.checksums,
        ending["tools"],
    )
    if ending["copy"]:
        folder.place(inside + ending["copy"], provenance.pack(origin))
    if build.target.is_folder:
        folder.place(inside + SUMS, pack_checksums(folder.checksums))
    sha256 = folder.checksums[SUMS if build.target.is_folder else name]
    size = sum(each.signature[1] for each in folder.files.values())
    folder.place(
        f"{name}.provenance.json", provenance.pack(origin | {"sha256": sha256, "size": size})
    )
    if not build.target.is_folder:
        folder.place(f"{name}.sha256", checksum_line(sha256, name))
    checksum = f"{SUMS} has sha256" if build.target.is_folder else "sha256"
    return replace(
        plan.manifest,
        run=build.request.run,
        sha256=sha256,
        files=folder.files,
        batches={key: [inside + file for file in blob.files] for key, blob in blobs.items()},
        summary=f"{human_size(size)} ({size:,} bytes), {checksum} {sha256}{plan.reuse}",
        closing=closing,
    )


def _write_documents(
    build: Build, plan: Plan, work: dict[str, Any], folder: _Folder, threads: int
) -> list[str]:
    from weightmill.workflow.measure import opened

    (scratch := folder.path / "scratch").mkdir(parents=True)
    with opened(build, plan, work, folder.path / build.inside, scratch, threads) as (it, job):
        for name, data in it.write(job).items():
            folder.place(build.inside + name, data)
        return list(it.closing(job))
