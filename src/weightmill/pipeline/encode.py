"""A part's job: run its recipes, and in a folder target make its files."""

from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.pipeline.build import Build
from weightmill.pipeline.plan import Ticket
from weightmill.pipeline.staging import record_files, staged_files
from weightmill.progress import Progress
from weightmill.store.atomic import remove, replacing
from weightmill.store.blueprint import Work, length
from weightmill.store.code import steps_digest
from weightmill.store.link import DamagedPart, Linker
from weightmill.store.parts import Entry, discard_part, find_part, write_part
from weightmill.store.signatures import check_unchanged


def make_part(build: Build, number: int) -> None:
    ticket: Ticket = build.load(f"ticket-{number}")
    work: Work = build.load(f"work-{number}")
    if build.target.is_folder:
        _make_files(build, number, ticket, work)
    else:
        encode(build, ticket, work, again=build.request.force)


def encode(build: Build, ticket: Ticket, work: Work, again: bool) -> Entry:
    """The part from the cache, where it is put first if it is missing or is to be made `again`."""

    def confirm() -> None:
        check_unchanged(ticket.signatures)
        if steps_digest(work.modules) != work.code:
            raise WeightmillError("weightmill's own code changed during the build. Run it again.")

    with build.parts.alone_on(ticket.key):
        if not again and (entry := find_part(build.parts, ticket.key)):
            return entry
        progress = Progress(f"{build.request.shown}: encoding {ticket.label}", ticket.nbytes)
        try:
            return write_part(build.parts, ticket.key, work.producers, confirm, progress)
        except (WeightmillError, OSError):
            # Half-written weights can look like any fault, and the change is the true cause.
            check_unchanged(ticket.signatures)
            raise


def _make_files(build: Build, number: int, ticket: Ticket, work: Work) -> None:
    folder = build.staging / ticket.files_key
    build.staging.mkdir(parents=True, exist_ok=True)
    with build.cache.alone_on(ticket.files_key):
        if staged_files(build, ticket.files_key):
            return
        remove(folder)
        with replacing(folder) as temporary:
            try:
                files = _link_files(build, number, ticket, work, temporary, build.request.force)
            except DamagedPart:
                files = _link_files(build, number, ticket, work, temporary, again=True)
            check_unchanged(ticket.signatures)
        record_files(build, ticket.files_key, files)
    if not build.request.settings.keep_parts:
        discard_part(build.parts, ticket.key)


def _link_files(
    build: Build, number: int, ticket: Ticket, work: Work, folder: Path, again: bool
) -> dict[str, str]:
    entries = {number: encode(build, ticket, work, again)} if work.producers else {}
    total = sum(length(segment) for file in work.files.values() for segment in file)
    linker = Linker(entries, Progress(f"{build.request.shown}: writing {ticket.label}", total))
    for parent in {(folder / name).parent for name in work.files}:
        parent.mkdir(parents=True, exist_ok=True)
    return {name: linker.link(folder / name, file) for name, file in work.files.items()}
