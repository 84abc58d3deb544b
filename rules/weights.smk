rule serialize_weights:
    """Encode a run of layers."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("serialize_weights-{key}.part"),
        checksums=in_steps("serialize_weights-{key}.part.xxh3"),
    log:
        step_log("serialize_weights-{key}"),
    priority: step_priority
    conda:
        "../envs/weightmill.yaml"
    threads: step_threads
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=step_mb,
        runtime=step_minutes,
    params:
        job=mill_job("make_step"),
    shell:
        "{params.job:q} {log:q} {threads} {output.part:q}"
