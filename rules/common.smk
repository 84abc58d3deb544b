# The run, and the patterns and commands that the rules share. An `include:` shares these names
# with the user's own, hence the prefix on the common ones.

import functools
import gc
import os
import re
import sys

from weightmill import targets as mill_targets
from weightmill.workflow import session as mill_session
from weightmill.workflow import worker as mill_worker
from weightmill.workflow.build import state_of
from weightmill.workflow.run import Host
from weightmill.workflow_files import STATE as MILL_STATE

MILL_IS_MODULE = __name__ is not None
MILL_IS_MAIN = os.path.samefile(workflow.basedir, MILL_HOME)
MILL_URGENT = 200  # the priority of short jobs that others wait for


@functools.cache
def mill_host():
    """What Snakemake has been asked."""
    looks_back = is_looking_back()
    if looks_back or uses_conda() or not workflow.local_exec:
        os.environ[mill_worker.VARIABLE] = mill_worker.OFF  # Each job runs where its rule says.
    until = [name for name in MILL_STEP_RULES if own_name(name) in workflow.dag_settings.until]
    mill_session.check_flags(until, touches=MILL_IS_MAIN and not looks_back and workflow.touch)
    return Host(
        executes=not (looks_back or workflow.dryrun or workflow.touch),
        looks_back=looks_back,
        is_imported=not MILL_IS_MAIN,
        uses_conda=uses_conda(),
        is_local=looks_back or workflow.local_exec,
        forces=is_forced,
        is_made=lambda path: any(rule.is_producer(path) for rule in workflow.rules),
        outputs=[
            str(path) for rule in workflow.rules if may_make_a_source(rule) for path in rule.output
        ],
    )


with mill_session.refusing():
    MILL = mill_session.open_run(
        config,
        mill_host,
        arguments=sys.argv[1:] if MILL_IS_MAIN else None,
        configfiles=workflow.config_settings.configfiles,
        is_job=not workflow.is_main_process,  # A cluster job parses this again.
        is_dry=workflow.output_settings.dryrun,
    )
if MILL_IS_MAIN:
    gc.freeze()  # Searching Snakemake's modules for garbage takes a fifth of a short run.

MILL_SHEETS = {}  # by the folder of the summary
MILL_FOLDER = "{folder,%s}" % MILL.folders
MILL_STEPS = "{folder}{target}.steps"
MILL_PLAN = f"{MILL_STEPS}/plan.json"
MILL_STEP_RULES = ["plan", *mill_targets.ENCODING_RULES, *mill_session.LATER_RULES]


def target_pattern(is_folder=None):
    """For outputs, so that our constraints bind no wildcard of a workflow that includes this."""
    kinds = mill_targets.TARGETS.values()
    names = [re.escape(each.name) for each in kinds if is_folder in (None, each.is_folder)]
    return "%s{target,%s}" % (MILL_FOLDER, "|".join(names))


def in_steps(name):
    """A step is named for its rule, what it holds and its key."""
    return f"{target_pattern()}.steps/{name}".replace("{step}", "{step,[a-z0-9_-]+}")


def step_log(name):
    return f"{MILL_STEPS}/logs/{name}.log"


def mill_job(wildcards, output):
    """The start of a command, which goes on with a function of weightmill.workflow.

    Snakemake counts no change in a parameter that is derived from the output.
    """
    if sheet := wildcards.get("sheet"):
        state = MILL_STATE / sheet / mill_targets.SUMMARY
    else:
        state = state_of(wildcards.folder, wildcards.get("target", mill_targets.SUMMARY))
    return ["python" if uses_conda() else sys.executable, f"{MILL_HOME}/scripts/job.py", state]


def mill_job_with_extras(wildcards, output):
    """No environment of envs/ has torch, and only one has a Python."""
    return [sys.executable, *mill_job(wildcards, output)[1:]]


def verification_environment(wildcards):
    name = "whisper.cpp" if wildcards.target == "ggml-model.bin" else "weightmill"
    is_gguf = wildcards.target.endswith((".gguf", "release"))
    return f"{MILL_HOME}/envs/{'llama.cpp' if is_gguf else name}.yaml"


def uses_conda():
    return any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)


def is_looking_back(dags=[]):
    """Whether this DAG is only to be shown. --report-after-run makes a second one for that."""
    if not dags:
        dags.append(workflow.dag)
    return workflow.executor_plugin is None or workflow.dag is not dags[0]


def may_make_a_source(candidate):
    """An evaluation may write its results into the checkpoint's folder."""
    read = [os.path.basename(path) for path in candidate.input if isinstance(path, str)]
    return not any(name.removesuffix(".verify.json") in mill_targets.TARGETS for name in read)


def own_name(name):
    """That of one of our rules, in the workflow that imports it."""
    return getattr(rules, name).rule.name if hasattr(rules, name) else None


def is_forced(path):
    asked = workflow.dag_settings
    named = {*asked.forcerun, *(asked.targets if asked.forcetargets else ())}
    paths = {os.path.abspath(name).partition(".steps/")[0] for name in named}
    if asked.forceall or os.path.abspath(path) in paths:
        return True
    if path.endswith(".verify.json"):
        makers = ["verify_output"]
    elif path.endswith(mill_targets.SUMMARY):
        makers = ["summarize", "sheet"]
    else:
        makers = [*MILL_STEP_RULES, "publish_file", "publish_folder"]
    return bool(named) and any(own_name(name) in named for name in makers)


def close_run(succeeded):
    if workflow.is_main_process:
        mill_session.close_run(MILL, MILL_SHEETS.values(), succeeded)
