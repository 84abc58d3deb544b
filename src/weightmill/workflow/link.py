"""All that can still fail, done in `<target>.steps/linked` while the old output stands."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.provenance import document
from weightmill.progress import human_size
from weightmill.store.atomic import remove, replacing, write_record
from weightmill.store.blueprint import WHOLE
from weightmill.store.checksums import SUMS, checksum_line, pack_checksums
from weightmill.store.link import sha256_of
from weightmill.store.parts import find_part
from weightmill.store.signatures import changed_during_build
from weightmill.targets import ENCODING_RULES
from weightmill.workflow import orders
from weightmill.workflow import receipt as receipts
from weightmill.workflow.build import Build, beside
from weightmill.workflow.ownership import check_replaceable
from weightmill.workflow.plan import Plan, read_plan
from weightmill.workflow.receipt import (
    Receipt,
    changed_files,
    intact_files,
    read_receipt,
    receipt_of,
)
from weightmill.workflow.staleness import changed_inputs
from weightmill.workflow.steps import files_of, join, make_step, seen_by

CLOCK_TICK_NS = 10**7  # by which a file's time may lag the clock


def is_kept(build: Build, plan: Plan) -> bool:
    """Whether the published file is already the planned one."""
    output, old = build.output, read_receipt(receipt_of(build.output))
    if build.target.is_folder or build.request.force or not (old and output.is_file()):
        return False
    return old.content_key == plan.batch_keys[-1] and (
        output.name not in changed_files(old, output) or sha256_of(output) == old.sha256
    )


def link_output(build: Build, threads: int = 1) -> None:
    plan, output = read_plan(build.steps), build.output
    small_files, inputs = build.load("layout")
    old = read_receipt(receipt_of(output))
    tools, reuse = _tools(build, plan), _reuse(build, plan)
    remove(build.steps / "linked")
    with replacing(build.steps / "linked") as folder:
        folder.mkdir()
        new = folder / output.name
        if build.target.is_folder:
            files = _link_folder(build, plan, small_files, new)
        elif old and is_kept(build, plan):
            _share(output, new)
            files, tools = {WHOLE: old.sha256}, old.tools
        else:
            files = join(build, plan, len(plan.batch_keys) - 1, new, build.parts, threads)
        for path in changed_inputs(seen_by(build), plan.target):
            if not os.path.isdir(path):
                raise changed_during_build(path)
        check_replaceable(build.request)

        sha256 = files[SUMS if build.target.is_folder else WHOLE]
        size = sum((new / name).stat().st_size for name in files)
        sidecars = {
            ".provenance.json": document(
                build.target, build.request.settings, inputs, files, size, tools
            )
        }
        if not build.target.is_folder:
            sidecars[".sha256"] = checksum_line(sha256, output.name)
        for ending, data in sidecars.items():
            beside(new, ending).write_bytes(data)
        names = [str(Path(output.name, name)) for name in files]
        names += [output.name + ending for ending in sidecars]
        summary = (
            f"{human_size(size)} ({size:,} bytes), "
            f"{f'{SUMS} has sha256' if build.target.is_folder else 'sha256'} {sha256}"
            f"{reuse}"
        )
        content_key = plan.batch_keys[-1] if plan.batch_keys else ""
        receipt = Receipt(plan.key, content_key, sha256, tools, summary, names)
        write_record(folder / receipts.NAME, vars(receipt))
        if output.is_file() and not os.path.samefile(output, new):
            # Snakemake then removes only a name, and the target is absent for a mere moment.
            with suppress(OSError):
                os.link(output, folder / "previous")


def _reuse(build: Build, plan: Plan) -> str:
    """The plan may be that of an earlier run, which made some of its steps."""
    started = orders.last_given(build.state) - CLOCK_TICK_NS
    # By their checksums, since a part that is not kept may be gone by now.
    endings = {name: ".xxh3" if name.endswith(".part") else ".sha256" for name in plan.to_encode}
    paths = [build.steps / f"{name}{ending}" for name, ending in endings.items()]
    encoded = sum(path.exists() and path.lstat().st_mtime_ns >= started for path in paths)
    count = sum(step.rule in ENCODING_RULES for step in plan.steps)
    return f", {count - encoded} of {count} parts reused" if count else ""


def _tools(build: Build, plan: Plan) -> dict[str, str]:
    derived = [step for step in plan.steps if step.rule in ("quantize_gguf", "compute_imatrix")]
    entries = [find_part(build.parts, step.key) for step in derived]
    return {name: digest for entry in entries if entry for name, digest in entry.tools.items()}


def _share(source: Path, path: Path) -> None:
    try:
        os.link(source.resolve(), path)
    except OSError:  # a file system without hard links
        shutil.copyfile(source, path)


def _link_folder(
    build: Build, plan: Plan, small_files: dict[str, bytes], folder: Path
) -> dict[str, str]:
    files: dict[str, str] = {}
    intact = intact_files(build.output)

    def place(name: str, content: Path | bytes, sha256: str = "") -> None:
        """A file that has not changed stays the same file."""
        files[name] = hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else sha256
        content = build.output / name if intact.get(name) == files[name] else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            _share(content, folder / name)

    for step in plan.steps:
        if step.is_folder:
            made = files_of(path := build.steps / step.name, intact)
            if made is None and path.exists():  # Snakemake took the damaged folder for made.
                make_step(build, step.name)
                made = files_of(path, intact)
            if made is None:
                raise WeightmillError(
                    f"The files of {step.label} changed in {build.steps} during the build. "
                    "Run again."
                )
            for name, sha256 in made.items():
                place(name, path / name, sha256)
    if plan.target == "release":
        from weightmill.workflow.programs import release_documents

        small_files = small_files | release_documents(build, plan, folder)
    for name, data in small_files.items():
        place(name, data)
    place(SUMS, pack_checksums(files))
    return files
