rule verify_output:
    """Hold a published output to its source: every tensor, and what the model computes."""
    input:
        verified_outputs,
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
        job=mill_job("verify_output", in_own_environment=False),
    shell:
        "{params.job:q} {log:q} {threads} {output.verdict:q}"
