rule merge_mtp:
    """Copy one shard of the quantised checkpoint, or write one of MTP layers."""
    input:
        plan=f"{JOBS}/plan_parts.done",
    output:
        f"{JOBS}/merge_mtp/{{number}}.done",
    log:
        f"{JOBS}/merge_mtp/{{number}}.log",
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
