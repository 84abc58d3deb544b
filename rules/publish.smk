# The manifest is the last output, because its mtime vouches for those before it.


rule publish_file:
    """Rename the finished file into place, with its checksum and provenance."""
    input:
        linked=f"{MILL_STEPS}/linked",
        pages=report_pages,
    output:
        file=target_pattern(is_folder=False),
        checksum=target_pattern(is_folder=False) + ".sha256",
        provenance=target_pattern(is_folder=False) + ".provenance.json",
        manifest=target_pattern(is_folder=False) + ".steps/manifest.json",
    log:
        step_log("publish"),
    priority: MILL_URGENT
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_resources.START_MINUTES,
    params:
        job=mill_job,
    shell:
        "{params.job:q} publish.publish {output.file:q} {threads} {log:q}"


rule publish_folder:
    """Rename the finished folder into place, with its provenance."""
    input:
        linked=f"{MILL_STEPS}/linked",
        pages=report_pages,
    output:
        folder=directory(target_pattern(is_folder=True)),
        provenance=target_pattern(is_folder=True) + ".provenance.json",
        manifest=target_pattern(is_folder=True) + ".steps/manifest.json",
    log:
        step_log("publish"),
    priority: MILL_URGENT
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: 1
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=mill_resources.START_MINUTES,
    params:
        job=mill_job,
    shell:
        "{params.job:q} publish.publish {output.folder:q} {threads} {log:q}"
