rule merge_mtp:
    """Copy one shard of the quantised checkpoint, or write one of MTP layers."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        files=directory(in_steps("merge_mtp-{key}")),
        checksums=in_steps("merge_mtp-{key}.sha256"),
    log:
        step_log("merge_mtp-{key}"),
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
