# Resources that depend on the size of a job's work. Only a cluster holds a job to them.


def found_by(checkpoint, wildcards):
    return needs.findings(jobs_of(wildcards) / f"{checkpoint}.done")


def part_of(wildcards):
    listed = found_by("plan_parts", wildcards)["jobs"]
    mine = [part for part in listed if part["number"] == int(wildcards.number)]
    return mine[0] if mine else {"read": 0, "written": 0}


def hashing_minutes(wildcards):
    batches = found_by("check_source", wildcards)["hashing"]
    return needs.minutes(sum(batches[int(wildcards.number) :][:1]))


def source_minutes(wildcards):
    return needs.minutes(found_by("check_source", wildcards)["source_bytes"])


def download_mb(wildcards):
    return needs.megabytes(found_by("check_source", wildcards)["source_bytes"])


def part_minutes(wildcards):
    part = part_of(wildcards)
    return needs.minutes(part["read"] + part["written"])


def part_mb(wildcards):
    return needs.megabytes(part_of(wildcards)["written"])


def linked_bytes(wildcards):
    """The files of a folder are made by its parts' jobs, and only named by the link."""
    is_folder = TARGETS[wildcards.target].is_folder
    return 0 if is_folder else found_by("plan_parts", wildcards)["bytes"]


def link_minutes(wildcards):
    return needs.minutes(2 * linked_bytes(wildcards))


def link_mb(wildcards):
    return needs.megabytes(linked_bytes(wildcards))


def quantize_minutes(wildcards):
    return needs.minutes(linked_bytes(wildcards), needs.SLOWEST_QUANTIZE_BYTES_PER_SECOND)


def verify_mem_mb(wildcards):
    request = Build(jobs_of(wildcards)).note("request")
    allowed = request and request.settings.verify_memory
    return needs.JOB_MEM_MB + (needs.megabytes(allowed) if allowed else needs.VERIFY_MEM_MB)


def verify_minutes(wildcards):
    size = needs.published_bytes(f"{wildcards.folder}{wildcards.target}.provenance.json")
    return needs.VERIFY_MINUTES + needs.minutes(3 * size)
