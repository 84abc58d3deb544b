rule sheet:
    """Build every row of the sheet of models, and the summary."""
    input:
        summary_target,
    localrule: True


rule summarize:
    """List the size, checksum and verdict of each row's targets."""
    input:
        summarized,
    output:
        table="{folder}summary.tsv",
    log:
        f"{LOGS}summary.log",
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=needs.START_MINUTES,
    params:
        job=job("summarize", SUMMARY),
    shell:
        "{params.job:q} {log:q} {threads}"
