rule publish_file:
    """Rename the finished file into place, with its checksum and provenance."""
    input:
        last_step,
    output:
        file=update("{folder}{target}"),
        checksum=update("{folder}{target}.sha256"),
        provenance=update("{folder}{target}.provenance.json"),
    log:
        f"{LOGS}{{target}}.log",
    wildcard_constraints:
        target=FILE_TARGETS,
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=needs.START_MINUTES,
    params:
        job=job("publish"),
    shell:
        "{params.job:q} {log:q} {threads}"


rule publish_folder:
    """Rename the finished folder into place, with its provenance."""
    input:
        last_step,
    output:
        folder=update(directory("{folder}{target}")),
        provenance=update("{folder}{target}.provenance.json"),
    log:
        f"{LOGS}{{target}}.log",
    wildcard_constraints:
        target=FOLDER_TARGETS,
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=needs.START_MINUTES,
    params:
        job=job("publish"),
    shell:
        "{params.job:q} {log:q} {threads}"
