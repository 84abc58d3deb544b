# What ties the rules to weightmill.workflow: patterns and input functions. An `include:` shares
# these names with the user's own, hence the prefix on the common ones.

import functools
import gc
import os
import re
import sys

from snakemake.exceptions import IncompleteCheckpointException
from snakemake.io import checkpoint_target

from weightmill import targets as mill_targets
from weightmill.workflow import closing as mill_closing
from weightmill.workflow import history as mill_history
from weightmill.workflow import needs as mill_needs
from weightmill.workflow.build import state_of
from weightmill.workflow.opening import open_run
from weightmill.workflow.run import Host

MILL_IS_MODULE = __name__ is not None
MILL_IS_MAIN = os.path.samefile(workflow.basedir, MILL_HOME)


def may_make_a_source(candidate):
    """An evaluation may write its results into the checkpoint's folder."""
    read = [os.path.basename(path) for path in candidate.input if isinstance(path, str)]
    return not any(name.removesuffix(".verify.json") in mill_targets.TARGETS for name in read)


@functools.cache
def mill_host():
    return Host(
        executes=not (is_looking_back() or workflow.dryrun or workflow.touch),
        looks_back=is_looking_back(),
        is_imported=not MILL_IS_MAIN,
        uses_conda=uses_conda(),
        forces=is_forced,
        is_made=lambda path: any(rule.is_producer(path) for rule in workflow.rules),
        outputs=[
            str(path) for rule in filter(may_make_a_source, workflow.rules) for path in rule.output
        ],
        ancient=ancient,
    )


with mill_closing.refusing():
    MILL = open_run(
        config,
        mill_host,
        arguments=sys.argv[1:] if MILL_IS_MAIN else None,
        configfiles=workflow.config_settings.configfiles,
        # A cluster job parses this again, and only reads the orders that it finds.
        is_job=not workflow.is_main_process,
        is_dry=workflow.output_settings.dryrun,
    )
if MILL_IS_MAIN:
    gc.freeze()  # Searching Snakemake's modules for garbage takes a fifth of a short run.

MILL_FOLDER = "{folder,%s}" % MILL.folders
MILL_STEPS = "{folder}{target}.steps"
MILL_PLAN = f"{MILL_STEPS}/plan.json"


def target_pattern(is_folder=None):
    """For outputs, so that our constraints bind no wildcard of a workflow that includes this."""
    kinds = mill_targets.TARGETS.values()
    names = [re.escape(each.name) for each in kinds if is_folder in (None, each.is_folder)]
    return "%s{target,%s}" % (MILL_FOLDER, "|".join(names))


def in_steps(name):
    return f"{target_pattern()}.steps/{name}".replace("{key}", "{key,[0-9a-f]+}")


def step_log(name):
    return f"{MILL_STEPS}/logs/{name}.log"


def is_looking_back(dags=[]):
    """Whether this DAG is only to be shown. --report-after-run makes a second one for that."""
    if not dags:
        dags.append(workflow.dag)
    return workflow.executor_plugin is None or workflow.dag is not dags[0]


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
        makers = ["plan", "link_output", "publish_file", "publish_folder"]
        makers += mill_targets.ENCODING_RULES
    return any(getattr(rules, name).rule.name in named for name in makers if hasattr(rules, name))


def uses_conda():
    methods = workflow.deployment_settings.deployment_method
    return any(method.name == "CONDA" for method in methods)


def mill_job(script, in_own_environment=True):
    """The start of a job's command. Only envs/weightmill.yaml has a Python of its own."""

    # Snakemake counts no change in a parameter that is derived from the output.
    def command(wildcards, output):
        python = "python" if in_own_environment and uses_conda() else sys.executable
        state = state_of(wildcards.folder, wildcards.get("target", mill_targets.SUMMARY))
        return [python, f"{MILL_HOME}/scripts/{script}.py", state]

    return command


def asking(question):
    """An input function that only the main process needs an answer from."""

    def answer(wildcards):
        if not workflow.is_main_process:
            return []
        with mill_closing.refusing():
            return question(wildcards)

    return answer


def steps_after(awaited, wildcards, pattern):
    """Wait for a checkpoint, and return the folder of its target's steps."""
    try:
        awaited.get(folder=wildcards.folder, target=wildcards.target)
    except IncompleteCheckpointException as incomplete:
        if "{" in wildcards.folder:  # which Snakemake would read as a wildcard
            incomplete.targetfile = checkpoint_target(pattern)
        raise
    return MILL_STEPS.format(**wildcards)


def plan_of(wildcards):
    if not hasattr(checkpoints, "plan"):
        sys.exit("error: weightmill's rules need each other. Import them all, with use rule *.")
    return mill_needs.plan_in(steps_after(checkpoints.plan, wildcards, MILL_PLAN))


def held_inputs(wildcards):
    return MILL.standing(wildcards.folder, wildcards.target).held


def without_braces(paths):
    if any("{" in path for path in paths):
        sys.exit(
            "error: Snakemake reads the braces in output_dir as wildcards. Name the target's path "
            "on the command line."
        )
    return paths


def for_report(output):
    def labels(page):
        return {"page": os.path.basename(page).split(".")[0].replace("_", " ")}

    pages = mill_history.pages(output)
    return [ancient(report(page, category=name, labels=labels(page))) for page, name in pages]


@asking
def default_targets(wildcards):
    main = MILL.models.main
    paths = without_braces([main.folder + name for name in main.settings.targets])
    # Snakemake pastes a job's wildcards into the report's script. This rule has none.
    built = mill_history.published(main.folder) if is_looking_back() else []
    others = [path for path in built if path not in paths or "<" in path]
    return paths + sum(map(for_report, others), [])


@asking
def source_inputs(wildcards):
    if not str(rules.plan.output[0]).startswith("{folder"):
        sys.exit("error: weightmill cannot take a module's prefix. Set its output_dir instead.")
    return MILL.standing(wildcards.folder, wildcards.target).inputs


@asking
def hashed_source(wildcards):
    """Only a cluster checks, downloads and hashes in jobs of their own."""
    if workflow.local_exec:
        return []
    checked = f"{MILL_STEPS}/check_source.json"
    batches = mill_needs.findings(steps_after(checkpoints.check_source, wildcards, checked))[
        "hashing"
    ]
    return [checked, *(f"{MILL_STEPS}/hash_tensors-{n}.json" for n in range(len(batches)))]


@asking
def needed_steps(wildcards):
    return [ancient(f"{MILL_STEPS}/{name}") for name in step_of(wildcards).needs]


@asking
def listed_steps(wildcards):
    steps = [step for step in plan_of(wildcards).steps if step.rule == wildcards.conversion]
    order = MILL.list_order(wildcards.folder, wildcards.target, wildcards.conversion)
    return [
        MILL_PLAN,
        order,
        *held_inputs(wildcards),
        *(f"{MILL_STEPS}/{step.name}" for step in steps),
    ]


@asking
def linked_steps(wildcards):
    order = MILL.link_order(wildcards.folder, wildcards.target)
    paths = [MILL_PLAN, *(f"{MILL_STEPS}/{name}" for name in plan_of(wildcards).linked)]
    return [order, *held_inputs(wildcards), *map(ancient, paths)]


@asking
def report_pages(wildcards):
    if is_looking_back() and MILL.holds_foreign_files(wildcards.folder, wildcards.target):
        # A missing input takes the job out of the DAG, where --delete-all-output would find it.
        return ["{folder}{target} holds what weightmill did not write"]
    is_shown = is_looking_back() and "<" not in wildcards.folder
    return for_report(wildcards.folder + wildcards.target) if is_shown else []


@asking
def verified_outputs(wildcards):
    paths = [f"{{folder}}{name}" for name in mill_targets.verified_with(wildcards.target)]
    return [*paths, *held_inputs(wildcards), MILL.verdict(wildcards.folder, wildcards.target)[1]]


@asking
def summary_target(wildcards):
    return without_braces([MILL.models.main.folder + mill_targets.SUMMARY])


@asking
def summarized_outputs(wildcards):
    return MILL.sheet(wildcards.folder)


def verification_environment(wildcards):
    name = "whisper.cpp" if wildcards.target == "ggml-model.bin" else "weightmill"
    is_gguf = wildcards.target.endswith((".gguf", "release"))
    return f"{MILL_HOME}/envs/{'llama.cpp' if is_gguf else name}.yaml"


def close_run(succeeded):
    if workflow.is_main_process:
        mill_closing.close(MILL, succeeded)
