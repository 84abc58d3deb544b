checkpoint check_source:
    """Check and download the source here, because nodes are often offline."""
    input:
        stamp=plan_stamp,
        local=local_inputs,
    output:
        findings=in_steps("check_source.json"),
    log:
        step_log("check_source"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_resources.START_MINUTES,
    params:
        job=mill_job,
    shell:
        "{params.job:q} planning.check_source {output.findings:q} {threads} {log:q}"


rule hash_tensors:
    """Digest each tensor in one batch of a large source's files."""
    input:
        findings=f"{MILL_STEPS}/check_source.json",
    output:
        digests=in_steps("hash_tensors-{batch,[0-9]+}.json"),
    log:
        step_log("hash_tensors-{batch}"),
    conda:
        "../envs/weightmill.yaml"
    threads: mill_resources.CLUSTER_THREADS
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=hashing_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} planning.hash_tensors {output.digests:q} {threads} {log:q}"
