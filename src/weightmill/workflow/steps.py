"""The jobs that make one step, and the one that lists a rule's files."""

from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.store.atomic import write_bytes
from weightmill.store.blobs import Blob
from weightmill.store.checksums import pack_checksums, sha256_of
from weightmill.targets import ENCODING_RULES
from weightmill.workflow.build import Build
from weightmill.workflow.encoding import assemble, encode
from weightmill.workflow.plan import Plan, Step, read_plan
from weightmill.workflow.step_files import point_at


def make_step(build: Build, output: Path, threads: int) -> None:
    # Freeing one large block stops glibc from handing each window's pages back to the kernel.
    bytes(16 << 20)
    with build.locked(alone=False):
        plan = read_plan(build)
        make(build, plan, plan.named(output.name), threads)


def make(build: Build, plan: Plan, step: Step, threads: int) -> Blob:
    if step.kind == "files":
        return assemble(build, plan, step, threads)
    if step.kind == "part":
        blob = encode(build, plan, step, build.parts, threads)
    else:
        from weightmill.workflow.measure import measure

        blob = measure(build, plan, step, threads)
    point_at(build.steps / step.name, blob)
    return blob


def list_steps(build: Build, output: Path, threads: int) -> None:
    """`<rule>.sha256`, of files that are first held to their own checksums."""
    with build.locked(alone=True):
        plan, rule, files = read_plan(build), output.stem, {}
        for step in plan.steps:
            if step.rule == rule:
                for name, seal in make(build, plan, step, threads).files.items():
                    path = Path(step.name, name)
                    files[str(path)] = seal.sha256 or sha256_of(build.steps / path)
        if not files:
            rules = sorted({step.rule for step in plan.steps} & set(ENCODING_RULES))
            others = f"It is made by {' and '.join(rules)}." if rules else "It is measured."
            raise WeightmillError(f"{build.request.shown} has no {rule} step. {others}")
        write_bytes(output, pack_checksums(files))
