"""Building targets in tests: in this process for speed, or through the real workflow."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from weightmill.configuration.values import resolve
from weightmill.targets import TARGETS, needs_calibration
from weightmill.workflow import orders
from weightmill.workflow.build import Build, Request
from weightmill.workflow.link import link_output
from weightmill.workflow.planning import make_plan
from weightmill.workflow.programs import measure_quality
from weightmill.workflow.publish import publish
from weightmill.workflow.steps import make_step

ROOT = Path(__file__).parent.parent
VECTORS = ROOT / "tests" / "vectors"


def sha256(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def expected_sha256(name):
    lines = (VECTORS / "expected.sha256").read_text().splitlines()
    return {path: digest for digest, path in map(str.split, lines)}[name]


def require(program):
    """The program's path. Without it the test is skipped, except in CI, which installs it."""
    found = shutil.which(program)
    if found is None:
        if os.environ.get("CI") == "true":
            pytest.fail(f"{program} is not on PATH")
        pytest.skip(f"{program} is not on PATH; ./check installs it where it can")
    return found


def current_llama_cpp():
    """The folder with the programs of the second judge, a llama.cpp much newer than 9222."""
    return Path(require(str(ROOT / ".tools" / "current" / "llama-results"))).parent


def settings_for(folder, **settings):
    """Validated settings, as the workflow has them when it runs in `folder`."""
    given = {
        key: str(value) if isinstance(value, Path) else value for key, value in settings.items()
    }
    return resolve(given, Path(folder).absolute())


def start(folder, target, force=False, **settings):
    """A build whose jobs have not run yet."""
    folder = Path(folder).absolute()
    resolved = settings_for(folder, **settings)
    if needs_calibration(TARGETS[target], resolved):
        resolved = replace(resolved, imatrix=str(build(folder, "imatrix.gguf", **settings)))
    job = Build(folder / ".snakemake" / "in-process" / target)
    path = str(folder / "output" / target)
    request = Request(target, f"output/{target}", path, resolved, {}, force=force)
    orders.give(job.state / "request", request.as_json(), is_stale=True, executes=True)
    return job


def plan(job):
    """Run the plan, and return the steps that Snakemake would then run, in order."""
    made = make_plan(job, threads=2)
    left = {}

    def visit(name):
        if not (job.steps / name).exists():
            step = made.step(name)
            for needed in step.needs:
                visit(needed)
            left[name] = {"name": name, "label": step.label, "rule": name.partition("-")[0]}

    for name in made.linked:
        visit(name)
    return list(left.values())


def finish(job, steps):
    for step in steps:
        (measure_quality if step["rule"] == "measure_quality" else make_step)(job, step["name"])
    link_output(job)
    publish(job)
    return job.output


def build(folder, target, **settings):
    """Run every job of `<folder>/output/<target>` in turn, and return that path."""
    job = start(folder, target, **settings)
    return finish(job, plan(job))


@dataclass
class Run:
    returncode: int
    text: str  # standard output and error

    @property
    def jobs(self):
        """How many jobs of each rule ran."""
        return Counter(re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):$", self.text, re.M))


def command(folder, *arguments, workflow=ROOT, **settings):
    config = [f"{key}={value}" for key, value in settings.items()]
    return [
        *(sys.executable, "-m", "snakemake", "-s", str(workflow / "Snakefile"), "-d", str(folder)),
        *("-j8", *map(str, arguments), *(["--config", *config] if config else [])),
    ]


def run(arguments, check=True, env=None, **options):
    result = subprocess.run(
        arguments,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=os.environ | (env or {}),
        timeout=1800,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout
    return Run(result.returncode, result.stdout)


def snakemake(folder, *arguments, check=True, env=None, workflow=ROOT, **settings):
    """Run the real workflow in `folder`. Arguments are targets and flags."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    line = command(folder, *arguments, workflow=workflow, **settings)
    return run(line, check=check, env=env, cwd=folder)


def weightmill(folder, *arguments, check=True, env=None):
    line = [sys.executable, "-m", "weightmill", *map(str, arguments)]
    return run(line, check=check, env=env, cwd=folder)
