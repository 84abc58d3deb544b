rule emit_graph:
    """Write the ncnn graph, which needs no weight data."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("emit_graph-{key}.part"),
        checksums=in_steps("emit_graph-{key}.part.xxh3"),
    log:
        step_log("emit_graph-{key}"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=step_mb,
        runtime=step_minutes,
    params:
        job=mill_job("make_step"),
    shell:
        "{params.job:q} {log:q} {threads} {output.part:q}"
