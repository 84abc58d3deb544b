rule emit_graph:
    """Store the ncnn graph, which needs no weight data."""
    input:
        plan=f"{JOBS}/plan_parts.done",
    output:
        f"{JOBS}/emit_graph/{{number}}.done",
    log:
        f"{JOBS}/emit_graph/{{number}}.log",
    localrule: True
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
