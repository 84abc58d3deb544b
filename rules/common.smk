# What ties the rules to weightmill.dag: patterns and input functions.

import os
import re
import sys
from pathlib import Path

from snakemake.io import IOFile

from weightmill.configuration.values import CONFIG
from weightmill.workflow import history
from weightmill.workflow import needs
from weightmill.workflow import workspace
from weightmill.workflow.closing import close
from weightmill.configuration.models import as_typed
from weightmill.workflow.run import Orders, Run, job_folder
from weightmill.errors import WeightmillError
from weightmill.workflow.build import Build
from weightmill.targets import SUMMARY, TARGETS, verified_with

# Where the jobs of one target keep their markers and logs in one run.
JOBS = f"{workspace.RUNS}/{{run}}/{{model}}/{{target}}"
LOGS = f"{workspace.STATE}/logs/_{{folder}}"
FILE_TARGETS = "|".join(re.escape(t.name) for t in TARGETS.values() if not t.is_folder)
FOLDER_TARGETS = "|".join(t.name for t in TARGETS.values() if t.is_folder)
AFTER_PUBLISHING = {"all", "sheet", "summarize", "verify_output"}


wildcard_constraints:
    folder="(.*/)?",
    run="[0-9a-f]{8}",
    model="[^/]+",
    target=f"{FILE_TARGETS}|{FOLDER_TARGETS}",
    number=r"\d+",


def start_run():
    """None in a cluster job, which parses this again and finds its orders in its folder."""
    if not workflow.is_main_process:
        return None
    try:
        started = Run(as_typed(config, sys.argv[1:]), orders)
    except WeightmillError as error:
        sys.exit(f"error: {error}")
    if not workflow.output_settings.dryrun:
        workspace.lock_working_folder()
    return started


def orders():
    return Orders(
        executes=not (is_looking_back() or workflow.dryrun or workflow.touch),
        forces=is_forced,
        uses_conda=uses_conda(),
        remake=(lambda path: None) if is_looking_back() else workflow.dag.forcefiles.add,
        forget=lambda path: workflow.persistence.cleanup_metadata(IOFile(path)),
    )


def is_looking_back(dags=[]):
    """Whether this DAG is only to be shown. --report-after-run makes a second one for that."""
    if not dags:
        dags.append(workflow.dag)
    return workflow.executor_plugin is None or workflow.dag is not dags[0]


def is_reporting():
    return is_looking_back() and any(word.startswith("--report") for word in sys.argv)


def is_forced(path):
    asked = workflow.dag_settings
    named = {*asked.forcerun, *(asked.targets if asked.forcetargets else ())}
    if asked.forceall or os.path.abspath(path) in map(os.path.abspath, named):
        return True
    forced_rules = {rule.name for rule in workflow.rules} & named
    if path.endswith(".verify.json"):
        return "verify_output" in forced_rules
    return path.endswith(SUMMARY) and forced_rules or forced_rules - AFTER_PUBLISHING


def uses_conda():
    methods = workflow.deployment_settings.deployment_method
    return any(method.name == "CONDA" for method in methods)


def jobs_of(wildcards, name=None):
    """The folder with the job's orders."""
    if "run" in wildcards.keys():
        return Path(JOBS.format(**wildcards))
    latest = RUN.id if RUN else workspace.LATEST.read_text()
    return job_folder(latest, wildcards.folder, name or wildcards.target)


def job(script, name=None, in_own_environment=True):
    """The start of a job's command. Only envs/weightmill.yaml has a Python of its own."""

    def command(wildcards):
        python = "python" if in_own_environment and uses_conda() else sys.executable
        return [
            python,
            f"{workflow.basedir}/scripts/{script}.py",
            jobs_of(wildcards, name),
        ]

    return command


def default_targets(wildcards):
    if is_reporting():
        paths = history.published()
    else:
        paths = [RUN.models.main.folder + name for name in RUN.models.main.settings.targets]
    return without_braces(paths)


def summary_target(wildcards):
    return without_braces([RUN.models.main.folder + SUMMARY])


def without_braces(paths):
    if any("{" in path for path in paths):
        raise WorkflowError(
            "Snakemake reads the braces in output_dir as wildcards. Name the target's path on "
            "the command line."
        )
    return paths


def downloaded(wildcards):
    found = needs.findings(checkpoints.check_source.get(**wildcards).output.findings)
    return [f"{JOBS}/{'download_weights' if found['download'] else 'check_source'}.done"]


def hashed(wildcards):
    found = needs.findings(checkpoints.check_source.get(**wildcards).output.findings)
    batches = [f"{JOBS}/hash_tensors/{n}.done" for n in range(len(found["hashing"]))]
    return batches or downloaded(wildcards)


def parts(wildcards):
    plan = checkpoints.plan_parts.get(**wildcards).output.findings
    return [plan, *(part["path"] for part in needs.findings(plan)["jobs"])]


def last_step(wildcards):
    if RUN is None:
        return []
    folder, target = wildcards.folder, wildcards.target
    if not is_looking_back():
        return RUN.last_step(folder, target)
    markers = history.last_step(folder, target)
    if not is_reporting():
        return markers or RUN.last_step(folder, target)
    return markers + [for_report(page, folder + target) for page in history.pages(folder, target)]


def for_report(page, output):
    category = output.replace("{", "(").replace("}", ")")
    return report(str(page), category=category, labels={"page": page.stem.replace("_", " ")})


def verified(wildcards):
    paths = [f"{{folder}}{name}" for name in verified_with(wildcards.target)]
    if RUN and not is_looking_back() and RUN.needs_verdict(wildcards.folder, wildcards.target):
        return paths
    return [ancient(path) for path in paths]


def summarized(wildcards):
    paths = [f"{{folder}}{path}" for path in RUN.sheet(wildcards.folder)]
    return paths if RUN.summary else [ancient(path) for path in paths]


def verification_environment(wildcards):
    names = {"model.gguf": "llama.cpp", "ggml-model.bin": "whisper.cpp"}
    return f"{workflow.basedir}/envs/{names.get(wildcards.target, 'weightmill')}.yaml"
