rule compute_imatrix:
    """Have llama-imatrix run the unquantised model on the calibration text."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        results=directory(in_steps("compute_imatrix-{step}")),
        checksums=in_steps("compute_imatrix-{step}.sha256"),
    log:
        step_log("compute_imatrix-{step}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=measuring_mem_mb,
        disk_mb=measuring_mb,
        runtime=measuring_minutes,
    params:
        job=mill_job_with_extras,
    shell:
        "{params.job:q} measure.run_step {output.results:q} {threads} {log:q}"


rule calibrate:
    """Run the source in torch, a layer at a time, for the statistics of fitted types."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        results=directory(in_steps("calibrate-{step}")),
        checksums=in_steps("calibrate-{step}.sha256"),
    log:
        step_log("calibrate-{step}"),
    conda:
        "../envs/weightmill.yaml"
    threads: every_core
    resources:
        mem_mb=measuring_mem_mb,
        disk_mb=measuring_mb,
        runtime=measuring_minutes,
        gpu=step_gpus,
    params:
        job=mill_job_with_extras,
    shell:
        "{params.job:q} measure.run_step {output.results:q} {threads} {log:q}"


rule measure_reference:
    """Run the unquantised model on the evaluation text, once for all of a release's types."""
    input:
        plan=ancient(MILL_PLAN),
    output:
        results=directory(in_steps("measure_reference-{step}")),
        checksums=in_steps("measure_reference-{step}.sha256"),
    log:
        step_log("measure_reference-{step}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=measuring_mem_mb,
        disk_mb=measuring_mb,
        runtime=measuring_minutes,
        gpu=step_gpus,
    params:
        job=mill_job_with_extras,
    shell:
        "{params.job:q} measure.run_step {output.results:q} {threads} {log:q}"


rule measure_quality:
    """Compare one of a release's models with that reference."""
    input:
        plan=ancient(MILL_PLAN),
        measured=needed_steps,
    output:
        results=directory(in_steps("measure_quality-{step}")),
        checksums=in_steps("measure_quality-{step}.sha256"),
    log:
        step_log("measure_quality-{step}"),
    conda:
        "../envs/llama.cpp.yaml"
    threads: every_core
    resources:
        mem_mb=measuring_mem_mb,
        disk_mb=measuring_mb,
        runtime=measuring_minutes,
        gpu=step_gpus,
    params:
        job=mill_job_with_extras,
    shell:
        "{params.job:q} measure.run_step {output.results:q} {threads} {log:q}"
