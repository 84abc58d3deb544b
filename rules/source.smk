checkpoint check_source:
    """Check headers, config and tokenizer, and lay the output out. Reads no weight."""
    output:
        findings=f"{JOBS}/check_source.done",
    log:
        f"{JOBS}/check_source.log",
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=needs.START_MINUTES,
    params:
        job=job("check_source"),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"


rule download_weights:
    """Fetch the shards that the layout reads. Local, because compute nodes are often offline."""
    input:
        checked=f"{JOBS}/check_source.done",
    output:
        f"{JOBS}/download_weights.done",
    log:
        f"{JOBS}/download_weights.log",
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=download_mb,
        runtime=source_minutes,
    params:
        job=job("download_weights"),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"


rule hash_tensors:
    """Digest each tensor in a batch of changed files, if they are too many for the plan's job."""
    input:
        downloaded,
    output:
        f"{JOBS}/hash_tensors/{{number}}.done",
    log:
        f"{JOBS}/hash_tensors/{{number}}.log",
    conda:
        "../envs/weightmill.yaml"
    threads: 4
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=hashing_minutes,
    params:
        job=job("hash_tensors"),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"


checkpoint plan_parts:
    """Give each part a key from the digests of its tensors, and list those that the cache lacks."""
    input:
        hashed,
    output:
        findings=f"{JOBS}/plan_parts.done",
    log:
        f"{JOBS}/plan_parts.log",
    conda:
        "../envs/weightmill.yaml"
    threads: 4
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=source_minutes,
    params:
        job=job("plan_parts"),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"
