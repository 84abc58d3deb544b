rule dequantize_fp8:
    """Widen one shard to BF16."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        files=directory(in_steps("dequantize_fp8-{key}")),
        checksums=in_steps("dequantize_fp8-{key}.sha256"),
    log:
        step_log("dequantize_fp8-{key}"),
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
