# The receipt is the last output, because its ctime vouches for those before it.


rule publish_file:
    """Rename the finished file into place, with its checksum and provenance."""
    input:
        linked=f"{MILL_STEPS}/linked",
        pages=report_pages,
    output:
        file=target_pattern(is_folder=False),
        checksum=target_pattern(is_folder=False) + ".sha256",
        provenance=target_pattern(is_folder=False) + ".provenance.json",
        receipt=target_pattern(is_folder=False) + ".steps/receipt.json",
    log:
        step_log("publish"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_needs.START_MINUTES,
    params:
        job=mill_job("publish"),
    shell:
        "{params.job:q} {log:q} {threads} {output.file:q}"


rule publish_folder:
    """Rename the finished folder into place, with its provenance."""
    input:
        linked=f"{MILL_STEPS}/linked",
        pages=report_pages,
    output:
        folder=directory(target_pattern(is_folder=True)),
        provenance=target_pattern(is_folder=True) + ".provenance.json",
        receipt=target_pattern(is_folder=True) + ".steps/receipt.json",
    log:
        step_log("publish"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_needs.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_needs.START_MINUTES,
    params:
        job=mill_job("publish"),
    shell:
        "{params.job:q} {log:q} {threads} {output.folder:q}"
