"""The files of one shard or layer of a folder target, made from its part."""

from pathlib import Path

from weightmill.progress import Progress
from weightmill.store.atomic import remove, replacing
from weightmill.store.blueprint import Work, length
from weightmill.store.link import DamagedPart, Linker
from weightmill.store.parts import discard_part
from weightmill.store.signatures import check_unchanged
from weightmill.workflow.build import Build
from weightmill.workflow.encode import encode
from weightmill.workflow.staging import record_files, staged_files
from weightmill.workflow.tickets import Ticket


def make_files(build: Build, number: int, ticket: Ticket, work: Work) -> None:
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
