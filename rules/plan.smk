checkpoint plan:
    """Check the source, download and hash its weights, and give each step its key."""
    input:
        local=source_inputs,
        hashed=hashed_source,
    output:
        plan=in_steps("plan.json"),
    log:
        step_log("plan"),
    conda:
        "../envs/weightmill.yaml"
    threads: plan_threads
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=source_minutes,
    params:
        job=mill_job("plan"),
    shell:
        "{params.job:q} {log:q} {threads} {output.plan:q}"


checkpoint check_source:
    """On a cluster: check and download the source here, because nodes are often offline."""
    input:
        local=source_inputs,
    output:
        findings=in_steps("check_source.json"),
    log:
        step_log("check_source"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_needs.START_MINUTES,
    params:
        job=mill_job("check_source"),
    shell:
        "{params.job:q} {log:q} {threads} {output.findings:q}"


rule hash_tensors:
    """On a cluster: digest each tensor in one batch of a large source's files."""
    input:
        findings=f"{MILL_STEPS}/check_source.json",
    output:
        digests=in_steps("hash_tensors-{batch,[0-9]+}.json"),
    log:
        step_log("hash_tensors-{batch}"),
    conda:
        "../envs/weightmill.yaml"
    threads: mill_needs.CLUSTER_THREADS
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=hashing_minutes,
    params:
        job=mill_job("hash_tensors"),
    shell:
        "{params.job:q} {log:q} {threads} {output.digests:q}"
