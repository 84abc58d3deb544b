rule pack_experts:
    """Quantise and pack the experts of one layer."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        files=directory(in_steps("pack_experts-{key}")),
        checksums=in_steps("pack_experts-{key}.sha256"),
    log:
        step_log("pack_experts-{key}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=files_mb,
        runtime=step_minutes,
    params:
        job=mill_job("make_step"),
    shell:
        "{params.job:q} {log:q} {threads} {output.files:q}"
