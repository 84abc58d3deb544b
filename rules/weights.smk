rule serialize_weights:
    """Encode a run of layers into the cache."""
    input:
        plan=f"{JOBS}/plan_parts.done",
    output:
        f"{JOBS}/serialize_weights/{{number}}.done",
    log:
        f"{JOBS}/serialize_weights/{{number}}.log",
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
