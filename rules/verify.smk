rule verify_output:
    """Hold a published output to its source: every tensor, and what the model computes."""
    input:
        stamp=verdict_stamp,
        outputs=verified_outputs,
        held=held_inputs,
    output:
        verdict=target_pattern() + ".verify.json",
    log:
        step_log("verify"),
    conda:
        verification_environment
    threads: 4
    resources:
        mem_mb=verify_mem_mb,
        disk_mb=1,
        runtime=verify_minutes,
    params:
        job=mill_job_with_extras,
    shell:
        "{params.job:q} verdict.verify_output {output.verdict:q} {threads} {log:q}"
