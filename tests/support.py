"""Building targets in tests: in this process for speed, or through the real workflow."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from weightmill.configuration.values import resolve
from weightmill.targets import needs_llama_quantize
from weightmill.workflow.build import Build, Request
from weightmill.workflow.check import check_source
from weightmill.workflow.download import download_weights
from weightmill.workflow.encode import make_part
from weightmill.workflow.hashing import hash_tensors
from weightmill.workflow.link import link_output
from weightmill.workflow.plan import plan_parts
from weightmill.workflow.publish import publish
from weightmill.workflow.quantize import quantize_gguf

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


def settings_for(folder, **settings):
    """Validated settings, as the workflow has them when it runs in `folder`."""
    given = {
        key: str(value) if isinstance(value, Path) else value for key, value in settings.items()
    }
    return resolve(given, Path(folder).absolute())


def start(folder, target, **settings):
    """A build whose jobs have not run yet."""
    folder = Path(folder).absolute()
    output = folder / "output" / target
    state = folder / ".snakemake" / "in-process"
    job = Build(state / uuid.uuid4().hex / "default" / target)
    receipt = str(state / f"{target}.receipt")
    resolved = settings_for(folder, **settings)
    job.save("request", Request(target, f"output/{target}", str(output), resolved, "", receipt))
    return job


def plan(job):
    """Run the jobs up to the plan, and return the part jobs that it asks for."""
    found = check_source(job)
    if found["download"]:
        download_weights(job)
    for batch in range(len(found["hashing"])):
        hash_tensors(job, batch, threads=2)
    return plan_parts(job, threads=2)["jobs"]


def finish(job, parts):
    for part in parts:
        make_part(job, part["number"])
    link_output(job)
    if needs_llama_quantize(job.target, job.request.settings):
        quantize_gguf(job)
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
