rule sheet:
    """Build every row of the sheet of models, and the summary."""
    input:
        summary_target,
    localrule: True


checkpoint plan_sheet:
    """Do the work of `plan` for many rows, so that Snakemake updates its DAG only once."""
    output:
        planned=f"{MILL.stamps}/{{sheet}}/planned.json",
    log:
        f"{MILL.stamps}/{{sheet}}/plan_sheet.log",
    conda:
        "../envs/weightmill.yaml"
    threads: plan_threads
    params:
        job=mill_job,
    shell:
        "{params.job:q} planning.plan_sheet {output.planned:q} {threads} {log:q}"


rule summarize:
    """List the size, checksum and verdict of each row's targets."""
    input:
        stamp=summary_stamp,
        outputs=summarized_outputs,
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
