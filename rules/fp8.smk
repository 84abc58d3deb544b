rule dequantize_fp8:
    """Widen one shard to BF16."""
    input:
        plan=f"{JOBS}/plan_parts.done",
    output:
        f"{JOBS}/dequantize_fp8/{{number}}.done",
    log:
        f"{JOBS}/dequantize_fp8/{{number}}.log",
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=part_mb,
        runtime=part_minutes,
    params:
        job=job("make_part"),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"
