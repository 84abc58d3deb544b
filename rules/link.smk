rule assemble_files:
    """Join a folder's files from parts that are already encoded."""
    input:
        plan=ancient(MILL_PLAN),
        parts=needed_steps,
    output:
        files=directory(in_steps("assemble_files-{step}")),
        checksums=in_steps("assemble_files-{step}.sha256"),
    log:
        step_log("assemble_files-{step}"),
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
        "{params.job:q} steps.make_step {output.files:q} {threads} {log:q}"


rule link_output:
    """Join the steps beside the output, checking each and hashing the whole."""
    input:
        stamp=link_stamp,
        steps=linked_steps,
        held=held_inputs,
    output:
        linked=temp(directory(in_steps("linked"))),
    log:
        step_log("link_output"),
    conda:
        "../envs/weightmill.yaml"
    threads: 2
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=link_mb,
        runtime=link_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} link.link_output {output.linked:q} {threads} {log:q}"
