rule sheet:
    """Build every row of the sheet of models, and the summary."""
    input:
        summary_target,
    localrule: True


rule summarize:
    """List the size, checksum and verdict of each row's targets."""
    input:
        summarized_outputs,
    output:
        table=f"{MILL_FOLDER}summary.tsv",
    log:
        ".snakemake/weightmill/logs/_{folder}summary.log",
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_needs.START_MINUTES,
    params:
        job=mill_job("summarize"),
    shell:
        "{params.job:q} {log:q} {threads} {output.table:q}"
