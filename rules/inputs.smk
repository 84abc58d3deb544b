# The input functions. A rule's `stamp` is how weightmill tells Snakemake that its result is stale.

from snakemake.exceptions import IncompleteCheckpointException
from snakemake.io import checkpoint_target

from weightmill.workflow import history as mill_history
from weightmill.workflow import resources as mill_resources
from weightmill.workflow.plan import plan_in
from weightmill.workflow.sheet import Sheet as MillSheet


def asking(question):
    """An input function that only the main process needs an answer from."""

    def answer(wildcards):
        if not workflow.is_main_process:
            return []
        with mill_session.refusing():
            return question(wildcards)

    return answer


def status_of(wildcards):
    return MILL.status(wildcards.folder, wildcards.target)


def after(name, wildcards, output):
    """Wait for a checkpoint, and return the folder of its target's steps."""
    if not hasattr(checkpoints, name):
        sys.exit("error: weightmill's rules need each other. Import them all, with use rule *.")
    try:
        getattr(checkpoints, name).get(folder=wildcards.folder, target=wildcards.target)
    except IncompleteCheckpointException as incomplete:
        if "{" in wildcards.folder:  # which Snakemake would read as a wildcard
            incomplete.targetfile = checkpoint_target(f"{MILL_STEPS}/{output}")
        raise
    return MILL_STEPS.format(**wildcards)


def whole_plan(wildcards):
    """Wait until the target is planned, and measured or streamed if it has to be."""
    if not status_of(wildcards).has_new_plan:
        after("plan", wildcards, "plan.json")
    plan = plan_in(MILL_STEPS.format(**wildcards))
    if plan and plan.is_measuring:
        plan = plan_in(after("replan", wildcards, "replan.json"))
    if plan and plan.shards:
        after("stream_source", wildcards, "stream_source.json")
    return plan


def files_of_steps(wildcards, keys):
    plan = plan_in(MILL_STEPS.format(**wildcards))
    return [ancient(f"{MILL_STEPS}/{step.name}") for step in plan.inputs(keys)] if plan else []


@asking
def default_targets(wildcards):
    main = MILL.models.main
    paths = without_braces([main.folder + name for name in main.settings.targets])
    # Snakemake pastes a job's wildcards into the report's script. This rule has none.
    built = mill_history.published(main.folder) if is_looking_back() else []
    others = [path for path in built if path not in paths or "<" in path]
    return paths + sum(map(for_report, others), [])


@asking
def plan_stamp(wildcards):
    if not str(rules.plan.output[0]).startswith("{folder"):
        sys.exit("error: weightmill cannot take a module's prefix. Set its output_dir instead.")
    return MILL.plan_stamp(wildcards.folder, wildcards.target)


@asking
def local_inputs(wildcards):
    return [*status_of(wildcards).made, *map(ancient, status_of(wildcards).plain)]


@asking
def held_inputs(wildcards):
    """Those that rules make. Later jobs read them too, so a temp() one must stay."""
    return list(map(ancient, status_of(wildcards).made))


@asking
def hashed_source(wildcards):
    """Only a cluster checks, downloads and hashes in jobs of their own."""
    if workflow.local_exec:
        return []
    batches = mill_resources.findings(after("check_source", wildcards, "check_source.json"))
    hashed = [f"hash_tensors-{number}.json" for number in range(len(batches["hashing"]))]
    return [f"{MILL_STEPS}/{name}" for name in ("check_source.json", *hashed)]


@asking
def measurements(wildcards):
    plan = plan_in(MILL_STEPS.format(**wildcards))
    return files_of_steps(wildcards, plan.wanted) if plan and plan.is_measuring else []


@asking
def other_plans(wildcards):
    """On one machine the plans come first anyway, and one that fails then stops no other."""
    return [] if workflow.local_exec else list(map(ancient, MILL.streamed_plans()))


@asking
def needed_steps(wildcards):
    return files_of_steps(wildcards, step_of(wildcards).needs)


@asking
def list_stamp(wildcards):
    return MILL.list_stamp(wildcards.folder, wildcards.target, wildcards.conversion)


@asking
def listed_steps(wildcards):
    steps = plan.steps if (plan := whole_plan(wildcards)) else []
    keys = [step.key for step in steps if step.rule == wildcards.conversion]
    return [MILL_PLAN, *files_of_steps(wildcards, keys)]


@asking
def link_stamp(wildcards):
    return MILL.want(wildcards.folder, wildcards.target)


@asking
def linked_steps(wildcards):
    keys = plan.wanted if (plan := whole_plan(wildcards)) else []
    return [ancient(MILL_PLAN), *files_of_steps(wildcards, keys)]


@asking
def report_pages(wildcards):
    MILL.want(wildcards.folder, wildcards.target)  # before Snakemake looks at any of its files
    if not is_looking_back():
        return []
    if not mill_history.is_ours(status_of(wildcards).build):
        # A missing input takes the job out of the DAG, where --delete-all-output would find it.
        return ["{folder}{target} holds what weightmill did not write"]
    return [] if "<" in wildcards.folder else for_report(wildcards.folder + wildcards.target)


@asking
def verdict_stamp(wildcards):
    return MILL.verdict_stamp(wildcards.folder, wildcards.target)


@asking
def verified_outputs(wildcards):
    return [f"{{folder}}{name}" for name in mill_targets.verified_with(wildcards.target)]


@asking
def summary_target(wildcards):
    return without_braces([MILL.models.main.folder + mill_targets.SUMMARY])


def sheet_of(wildcards):
    if wildcards.folder not in MILL_SHEETS:
        MILL_SHEETS[wildcards.folder] = MillSheet(MILL, wildcards.folder)
    return MILL_SHEETS[wildcards.folder]


@asking
def summary_stamp(wildcards):
    return sheet_of(wildcards).stamp


@asking
def summarized_outputs(wildcards):
    sheet = sheet_of(wildcards)
    if sheet.planned_together and workflow.local_exec:
        checkpoints.plan_sheet.get(sheet=sheet.build.state.parent.name)
        sheet.take_plans()
    return sheet.inputs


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
