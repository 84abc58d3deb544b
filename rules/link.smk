rule list_steps:
    """Run one conversion rule for a target, and list the SHA-256 of the files that it made."""
    input:
        steps=listed_steps,
    output:
        checksums=in_steps("{conversion," + "|".join(mill_targets.ENCODING_RULES) + "}.sha256"),
    log:
        step_log("{conversion}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=link_minutes,
    params:
        job=mill_job("list_steps"),
    shell:
        "{params.job:q} {log:q} {threads} {output.checksums:q}"


rule assemble_files:
    """Join a folder's files from parts that are already encoded."""
    input:
        plan=ancient(MILL_PLAN),
        parts=needed_steps,
    output:
        files=directory(in_steps("assemble_files-{key}")),
        checksums=in_steps("assemble_files-{key}.sha256"),
    log:
        step_log("assemble_files-{key}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=step_mb,
        runtime=step_minutes,
    params:
        job=mill_job("make_step"),
    shell:
        "{params.job:q} {log:q} {threads} {output.files:q}"


rule link_output:
    """Join the steps beside the output, checking each and hashing the whole."""
    input:
        steps=linked_steps,
    output:
        linked=temp(directory(in_steps("linked"))),
    log:
        step_log("link_output"),
    conda:
        "../envs/weightmill.yaml"
    threads: 2
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=link_mb,
        runtime=link_minutes,
    params:
        job=mill_job("link_output"),
    shell:
        "{params.job:q} {log:q} {threads} {output.linked:q}"
