rule serialize_weights:
    """Encode a run of layers."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("serialize_weights-{step}.part"),
        checksums=in_steps("serialize_weights-{step}.part.xxh3"),
    log:
        step_log("serialize_weights-{step}"),
    priority: step_priority
    conda:
        "../envs/weightmill.yaml"
    threads: step_threads
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=step_mb,
        runtime=step_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.make_step {output.part:q} {threads} {log:q}"


rule export_tokenizer:
    """Write the tokenizer as the format stores it."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("export_tokenizer-{step}.part"),
        checksums=in_steps("export_tokenizer-{step}.part.xxh3"),
    log:
        step_log("export_tokenizer-{step}"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=step_mb,
        runtime=step_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.make_step {output.part:q} {threads} {log:q}"


rule emit_graph:
    """Write the ncnn graph, which needs no weight data."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("emit_graph-{step}.part"),
        checksums=in_steps("emit_graph-{step}.part.xxh3"),
    log:
        step_log("emit_graph-{step}"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=step_mb,
        runtime=step_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.make_step {output.part:q} {threads} {log:q}"


rule dequantize_fp8:
    """Widen one shard to BF16."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        files=directory(in_steps("dequantize_fp8-{step}")),
        checksums=in_steps("dequantize_fp8-{step}.sha256"),
    log:
        step_log("dequantize_fp8-{step}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=files_mb,
        runtime=step_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.make_step {output.files:q} {threads} {log:q}"


rule merge_mtp:
    """Copy one shard of the quantised checkpoint, or write one of MTP layers."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        files=directory(in_steps("merge_mtp-{step}")),
        checksums=in_steps("merge_mtp-{step}.sha256"),
    log:
        step_log("merge_mtp-{step}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=files_mb,
        runtime=step_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.make_step {output.files:q} {threads} {log:q}"


rule pack_experts:
    """Quantise and pack the experts of one layer."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        files=directory(in_steps("pack_experts-{step}")),
        checksums=in_steps("pack_experts-{step}.sha256"),
    log:
        step_log("pack_experts-{step}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=files_mb,
        runtime=step_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.make_step {output.files:q} {threads} {log:q}"


rule list_steps:
    """Run one of the rules above for a target, and list the SHA-256 of the files that it made."""
    input:
        stamp=list_stamp,
        steps=listed_steps,
        held=held_inputs,
    output:
        checksums=in_steps("{conversion," + "|".join(mill_targets.ENCODING_RULES) + "}.sha256"),
    log:
        step_log("{conversion}"),
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=link_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} steps.list_steps {output.checksums:q} {threads} {log:q}"
