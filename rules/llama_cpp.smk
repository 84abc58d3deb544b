rule quantize_gguf:
    """Have llama-quantize make a type that our kernels lack."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("quantize_gguf-{key}.part"),
        checksums=in_steps("quantize_gguf-{key}.part.xxh3"),
    log:
        step_log("quantize_gguf-{key}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=mill_needs.PROGRAM_MEM_MB,
        disk_mb=model_mb,
        runtime=program_minutes,
    params:
        job=mill_job("make_step", in_own_environment=False),
    shell:
        "{params.job:q} {log:q} {threads} {output.part:q}"


rule compute_imatrix:
    """Have llama-imatrix measure the unquantised model on the calibration text."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("compute_imatrix-{key}.part"),
        checksums=in_steps("compute_imatrix-{key}.part.xxh3"),
    log:
        step_log("compute_imatrix-{key}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=running_mem_mb,
        disk_mb=model_mb,
        runtime=program_minutes,
    params:
        job=mill_job("make_step", in_own_environment=False),
    shell:
        "{params.job:q} {log:q} {threads} {output.part:q}"


rule measure_reference:
    """Run the unquantised model on the evaluation text, once for all of a release's types."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        part=in_steps("measure_reference-{key}.part"),
        checksums=in_steps("measure_reference-{key}.part.xxh3"),
    log:
        step_log("measure_reference-{key}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=running_mem_mb,
        disk_mb=model_mb,
        runtime=program_minutes,
    params:
        job=mill_job("make_step", in_own_environment=False),
    shell:
        "{params.job:q} {log:q} {threads} {output.part:q}"


rule measure_quality:
    """Compare one of a release's models with that reference."""
    input:
        plan=ancient(MILL_PLAN),
        measured=needed_steps,
    output:
        figures=in_steps("measure_quality-{key}.json"),
    log:
        step_log("measure_quality-{key}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=running_mem_mb,
        disk_mb=1,
        runtime=program_minutes,
    params:
        job=mill_job("measure_quality", in_own_environment=False),
    shell:
        "{params.job:q} {log:q} {threads} {output.figures:q}"
