"""A part's job: run its recipes, and in a folder target make its files."""

from weightmill.errors import WeightmillError
from weightmill.progress import Progress
from weightmill.store.blueprint import Work
from weightmill.store.code import steps_digest
from weightmill.store.parts import Entry, find_part, write_part
from weightmill.store.signatures import check_unchanged
from weightmill.workflow.build import Build
from weightmill.workflow.tickets import Ticket


def make_part(build: Build, number: int) -> None:
    ticket: Ticket = build.load(f"ticket-{number}")
    work: Work = build.load(f"work-{number}")
    if build.target.is_folder:
        from weightmill.workflow.assemble import make_files

        make_files(build, number, ticket, work)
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
