rule export_tokenizer:
    """Store the tokenizer as a part of its own."""
    input:
        plan=f"{JOBS}/plan_parts.done",
    output:
        f"{JOBS}/export_tokenizer/{{number}}.done",
    log:
        f"{JOBS}/export_tokenizer/{{number}}.log",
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
