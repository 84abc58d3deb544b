"""Building targets in tests: in this process for speed, or through the real workflow."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from weightmill.configuration.models import Model
from weightmill.configuration.values import resolve
from weightmill.workflow import link, planning, publish, steps, streaming
from weightmill.workflow.build import Build
from weightmill.workflow.plan import read_plan
from weightmill.workflow.run import Host
from weightmill.workflow.run import Run as Workflow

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
    """A build whose jobs have not run yet, as the rules ask for it. What it reads is built."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    model = Model("", "output/", settings_for(folder, **settings))
    models = SimpleNamespace(main=model, at=lambda folder: model)
    host = Host(looks_back=True, has_jobs=False, forces=lambda path: force)
    with chdir(folder):
        status = Workflow(models, "", lambda: host).status("output/", target)
    for first in status.upstream.values():
        job = Build(folder / first.build.state)
        finish(job, plan(job))
    return Build(folder / status.build.state)


def plan(job):
    """Run the plan, and return the steps that it leaves to Snakemake, in order."""

    def pending():
        made = read_plan(job)
        left = (made.by_key[key] for key in made.pending)
        return [{"name": s.name, "label": s.label, "rule": s.maker} for s in left if s.rule]

    planning.make_plan(job, threads=2, is_first=True)
    measured = pending() if read_plan(job).is_measuring else []
    if read_plan(job).is_measuring:
        for step in measured:
            make_step(job, step["name"])
        planning.replan(job, job.steps / "replan.json", threads=2)
    if read_plan(job).shards:
        streaming.stream_source(job, job.steps / "stream_source.json", threads=2)
    return measured + pending()


def make_step(job, name):
    steps.make_step(job, job.steps / name, threads=1)


def finish(job, planned):
    for step in planned:
        make_step(job, step["name"])
    link.link_output(job, job.steps / "linked", threads=1)
    publish.publish(job, job.output, threads=1)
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
        """How many jobs of each rule ran, but for the stamps, which run no command."""
        rules = re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):$", self.text, re.M)
        return Counter(rule for rule in rules if not rule.endswith("stamp"))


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
