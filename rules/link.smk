rule assemble_files:
    """Make a folder's files for a shard or a layer whose part is in the cache."""
    input:
        plan=f"{JOBS}/plan_parts.done",
    output:
        f"{JOBS}/assemble_files/{{number}}.done",
    log:
        f"{JOBS}/assemble_files/{{number}}.log",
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


rule link_output:
    """Join the parts beside the output, checking each and hashing the whole."""
    input:
        parts,
    output:
        f"{JOBS}/link_output.done",
    log:
        f"{JOBS}/link_output.log",
    conda:
        "../envs/weightmill.yaml"
    threads: 2
    resources:
        mem_mb=needs.JOB_MEM_MB,
        disk_mb=link_mb,
        runtime=link_minutes,
    params:
        job=job("link_output"),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"


rule quantize_gguf:
    """Have llama-quantize make a K-quant from the linked file."""
    input:
        linked=f"{JOBS}/link_output.done",
    output:
        f"{JOBS}/quantize_gguf.done",
    log:
        f"{JOBS}/quantize_gguf.log",
    conda:
        "../envs/llama.cpp.yaml"
    threads: 8
    resources:
        mem_mb=needs.QUANTIZE_MEM_MB,
        disk_mb=link_mb,
        runtime=quantize_minutes,
    params:
        job=job("quantize_gguf", in_own_environment=False),
    shell:
        "{params.job:q} {log:q} {threads} {output:q}"
