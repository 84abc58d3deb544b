# Threads and resources that depend on the size of a job's work. Only a cluster holds a job to them.

from weightmill.workflow.resources import megabytes as mill_mb
from weightmill.workflow.resources import minutes as mill_minutes


def step_of(wildcards):
    return mill_resources.step_in(MILL_STEPS.format(**wildcards), wildcards.step)


def every_core(wildcards):
    return workflow.cores if workflow.local_exec else mill_resources.CLUSTER_THREADS


def plan_threads(wildcards):
    return min(every_core(wildcards), mill_resources.MOST_THREADS)


def step_threads(wildcards):
    return mill_resources.threads(step_of(wildcards), workflow.cores) if workflow.local_exec else 1


def step_priority(wildcards):
    """The longest first, so that the cores end together."""
    return int(100 * step_of(wildcards).share)


def step_minutes(wildcards):
    return mill_minutes(step_of(wildcards).read + step_of(wildcards).bytes)


def step_mb(wildcards):
    return mill_mb(step_of(wildcards).bytes)


def files_mb(wildcards):
    """The part, and the files that are made of it."""
    return 2 * step_mb(wildcards)


def measuring_mem_mb(wildcards):
    """A program of llama.cpp also maps the whole model."""
    step = step_of(wildcards)
    return mill_resources.JOB_MEM_MB + mill_mb(
        step.demands.memory + step.read * bool(step.demands.programs)
    )


def measuring_mb(wildcards):
    return mill_mb(step_of(wildcards).read + step_of(wildcards).bytes)


def measuring_minutes(wildcards):
    return mill_minutes(step_of(wildcards).read, mill_resources.SLOWEST_MEASURING_BYTES_PER_SECOND)


def step_gpus(wildcards):
    return step_of(wildcards).demands.gpus


def source_minutes(wildcards):
    return mill_minutes(mill_resources.findings(MILL_STEPS.format(**wildcards))["bytes"])


def hashing_minutes(wildcards):
    batches = mill_resources.findings(MILL_STEPS.format(**wildcards))["hashing"]
    return mill_minutes(sum(batches[int(wildcards.batch) :][:1]))


def planned_bytes(wildcards):
    return plan.bytes if (plan := plan_in(MILL_STEPS.format(**wildcards))) else 0


def link_minutes(wildcards):
    return mill_minutes(2 * planned_bytes(wildcards))


def link_mb(wildcards):
    """The files of a folder are made by its steps, and only named by the link."""
    return mill_mb(
        0 if mill_targets.TARGETS[wildcards.target].is_folder else planned_bytes(wildcards)
    )


def verify_mem_mb(wildcards):
    allowed = MILL.models.at(wildcards.folder).settings.verify_memory
    return mill_resources.JOB_MEM_MB + (
        mill_mb(allowed) if allowed else mill_resources.VERIFY_MEM_MB
    )


def verify_minutes(wildcards):
    return mill_resources.VERIFY_MINUTES + mill_minutes(3 * planned_bytes(wildcards))
