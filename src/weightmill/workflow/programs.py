"""The steps that run one of llama.cpp's programs."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from blake3 import blake3

from weightmill import events
from weightmill.errors import WeightmillError, warn
from weightmill.store.atomic import write_bytes
from weightmill.store.cache import Cache
from weightmill.store.code import files_digest
from weightmill.store.digests import digest_of
from weightmill.store.parts import Entry, adopt_part
from weightmill.store.signatures import changed_during_build
from weightmill.targets import TARGETS, programs_of
from weightmill.workflow.build import Build, Request
from weightmill.workflow.fingerprint import environments
from weightmill.workflow.plan import Plan, read_plan
from weightmill.workflow.receipt import intact_files
from weightmill.workflow.staleness import changed_inputs
from weightmill.workflow.steps import encode, files_of, join, seen_by

WEIGHTS_ONLY = "WEIGHTMILL_WEIGHTS_ONLY"  # set by `reproduce`, which compares no measured figure
# By rule, our own code that runs the program.
MODULES = {
    "quantize_gguf": "runtime/llama_quantize.py",
    "compute_imatrix": "runtime/llama_quantize.py",
    "measure_reference": "release/quality.py",
}


def _program(request: Request, rule: str) -> str:
    return programs_of(TARGETS[request.target], request.settings)[rule]


def can_run(request: Request, rule: str) -> bool:
    if rule == "measure_reference" and WEIGHTS_ONLY in os.environ:
        return False
    return request.uses_conda or shutil.which(_program(request, rule)) is not None


def check_programs(request: Request) -> None:
    """A release does without its quality figures. Nothing else can do without its program."""
    for rule, program in programs_of(TARGETS[request.target], request.settings).items():
        if can_run(request, rule):
            continue
        if rule != "measure_reference":
            need = "An importance matrix" if rule == "compute_imatrix" else "This type"
            raise WeightmillError(
                f"{need} is made by {program}, which is not on PATH. Install llama.cpp, or add "
                "--sdm conda to take it from envs/."
            )
        if WEIGHTS_ONLY not in os.environ:
            warn(
                f"The release's quality is not measured, because {program} is not on PATH. Install "
                "llama.cpp, or add --sdm conda to take it from envs/."
            )
    if request.target == "imatrix.gguf" and request.settings.calibration:
        from weightmill.runtime.llama_quantize import read_calibration

        read_calibration(Path(request.settings.calibration))


def identity(request: Request, rule: str) -> str:
    """For a key. The plan's job does not run in the environment that has the program."""
    build = environments(True) if request.uses_conda else _digest(_program(request, rule))
    return digest_of(build, files_digest([MODULES[rule]]))


def _digest(program: str) -> str:
    from weightmill.runtime.llama_quantize import program_files

    hasher = blake3()
    for file in program_files(program):
        hasher.update(file.read_bytes())
    return hasher.hexdigest()


def derive(build: Build, plan: Plan, number: int, parts: Cache, threads: int) -> Entry:
    """Write the unquantised model beside the output, run the program on it, and keep its result."""
    from weightmill.runtime import llama_quantize

    rule, batch, arguments = build.load(f"part-{number}")
    settings, program = build.request.settings, _program(build.request, rule)
    with TemporaryDirectory(prefix="scratch-", dir=build.steps) as name:
        model, result = Path(name, "model.gguf"), Path(name, "result")
        join(build, plan, batch, model, Cache(Path(name)), threads)
        events.post("stage", f"{build.request.shown}: running {program}", total=0)
        if rule == "quantize_gguf":
            llama_quantize.quantize(model, result, replace(settings, dtype=arguments[0]), threads)
        elif rule == "compute_imatrix":
            llama_quantize.compute_imatrix(model, Path(settings.calibration or ""), result, threads)
        else:
            from weightmill.release import quality

            quality.write_reference(model, build.load("facts"), result, threads)
        for path in changed_inputs(seen_by(build), plan.target):
            if not Path(path).is_dir():
                raise changed_during_build(path)
        return adopt_part(parts, plan.part_keys[number], result, {program: _digest(program)})


def measure_quality(build: Build, name: str, threads: int = 1) -> None:
    from weightmill.release import quality

    plan = read_plan(build.steps)
    step = plan.step(name)
    folder, reference = build.steps / step.needs[0], plan.step(step.needs[1])
    entry = encode(build, plan, reference.number, build.parts, threads=threads)
    events.post("stage", f"{build.request.shown}: measuring {step.label}", total=0)
    pieces = files_of(folder, intact_files(build.output)) or [""]
    model = folder / min(pieces)  # llama.cpp finds the others by the first
    figures = quality.measure(model, entry.path, build.load("facts"), threads)
    build.cache.remember("verdicts", step.key, figures)
    write_bytes(build.steps / name, json.dumps(figures).encode())


def release_documents(build: Build, plan: Plan, folder: Path) -> dict[str, bytes]:
    """The card and its companions, for the models that stand in `folder`."""
    from weightmill.release.documents import documents

    figures = {
        step.label: json.loads((build.steps / step.name).read_bytes())
        for step in plan.steps
        if step.rule == "measure_quality"
    }
    return documents(build.load("facts"), folder, figures)
