rule export_tokenizer:
    """Write the tokenizer as the format stores it."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("export_tokenizer-{key}.part"),
        checksums=in_steps("export_tokenizer-{key}.part.xxh3"),
    log:
        step_log("export_tokenizer-{key}"),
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
