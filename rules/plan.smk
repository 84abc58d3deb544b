rule stamp:
    """Make all that reads this stamp stale. It runs when weightmill has written a newer reason."""
    input:
        f"{MILL.stamps}/{{name}}/reason",
    output:
        touch(f"{MILL.stamps}/{{name}}/stamp"),
    priority: MILL_URGENT
    localrule: True


checkpoint plan:
    """Check the source, download and hash its weights, and give each step its key."""
    input:
        stamp=plan_stamp,
        local=local_inputs,
        hashed=hashed_source,
    output:
        plan=in_steps("plan.json"),
    log:
        step_log("plan"),
    priority: MILL_URGENT
    conda:
        "../envs/weightmill.yaml"
    threads: plan_threads
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=source_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} planning.plan {output.plan:q} {threads} {log:q}"


checkpoint replan:
    """Plan again, now that what the layout reads has been measured."""
    input:
        plan=ancient(MILL_PLAN),
        measured=measurements,
    output:
        done=in_steps("replan.json"),
    log:
        step_log("replan"),
    priority: MILL_URGENT
    conda:
        "../envs/weightmill.yaml"
    threads: plan_threads
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=1,
        runtime=link_minutes,
    params:
        job=mill_job,
    shell:
        "{params.job:q} planning.replan {output.done:q} {threads} {log:q}"


checkpoint stream_source:
    """With keep_source=false: fetch each shard, encode all that reads it, and remove it."""
    input:
        plan=ancient(MILL_PLAN),
        others=other_plans,
    output:
        fetched=in_steps("stream_source.json"),
    log:
        step_log("stream_source"),
    localrule: True
    conda:
        "../envs/weightmill.yaml"
    threads: every_core
    resources:
        mem_mb=mill_resources.JOB_MEM_MB,
        disk_mb=link_mb,
        runtime=mill_resources.START_MINUTES,
    params:
        job=mill_job,
    shell:
        "{params.job:q} streaming.stream_source {output.fetched:q} {threads} {log:q}"
