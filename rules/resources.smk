# Threads and resources that depend on the size of a job's work. Only a cluster holds a job to them.


def step_of(wildcards):
    return mill_needs.step_in(MILL_STEPS.format(**wildcards), wildcards.key)


def every_core(wildcards):
    return workflow.cores if workflow.local_exec else mill_needs.CLUSTER_THREADS


def plan_threads(wildcards):
    return min(every_core(wildcards), mill_needs.MOST_THREADS)


def step_threads(wildcards):
    return mill_needs.threads(step_of(wildcards), workflow.cores) if workflow.local_exec else 1


def step_priority(wildcards):
    """The longest first, so that the cores end together."""
    return int(100 * step_of(wildcards).share)


def step_minutes(wildcards):
    return mill_needs.minutes(step_of(wildcards).read + step_of(wildcards).bytes)


def step_mb(wildcards):
    return mill_needs.megabytes(step_of(wildcards).bytes)


def files_mb(wildcards):
    """The part, and the files that are made of it."""
    return 2 * step_mb(wildcards)


def model_mb(wildcards):
    return mill_needs.megabytes(step_of(wildcards).read + step_of(wildcards).bytes)


def running_mem_mb(wildcards):
    return mill_needs.PROGRAM_MEM_MB + mill_needs.megabytes(step_of(wildcards).read)


def program_minutes(wildcards):
    return mill_needs.minutes(step_of(wildcards).read, mill_needs.SLOWEST_PROGRAM_BYTES_PER_SECOND)


def source_minutes(wildcards):
    return mill_needs.minutes(mill_needs.findings(MILL_STEPS.format(**wildcards))["bytes"])


def hashing_minutes(wildcards):
    batches = mill_needs.findings(MILL_STEPS.format(**wildcards))["hashing"]
    return mill_needs.minutes(sum(batches[int(wildcards.batch) :][:1]))


def planned_bytes(wildcards):
    """The files of a folder are made by its steps, and only named by the link."""
    plan = mill_needs.plan_in(MILL_STEPS.format(**wildcards))
    return plan.bytes if plan and not mill_targets.TARGETS[wildcards.target].is_folder else 0


def link_minutes(wildcards):
    return mill_needs.minutes(2 * planned_bytes(wildcards))


def link_mb(wildcards):
    return mill_needs.megabytes(planned_bytes(wildcards))


def verify_mem_mb(wildcards):
    allowed = MILL.models.at(wildcards.folder).settings.verify_memory
    return mill_needs.JOB_MEM_MB + (
        mill_needs.megabytes(allowed) if allowed else mill_needs.VERIFY_MEM_MB
    )


def verify_minutes(wildcards):
    size = mill_needs.published_bytes(wildcards.folder + wildcards.target)
    return mill_needs.VERIFY_MINUTES + mill_needs.minutes(3 * size)
