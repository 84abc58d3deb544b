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
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_resources.START_MINUTES,
    params:
        job=mill_job,
    shell:
        "{params.job:q} summary.summarize {output.table:q} {threads} {log:q}"
