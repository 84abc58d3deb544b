import runpy

from snakemake.utils import min_version

min_version("9.27.2")

MILL_HOME = str(workflow.current_basedir)
runpy.run_path(f"{MILL_HOME}/scripts/package.py")  # makes this workflow's own weightmill importable


include: "rules/common.smk"
include: "rules/inputs.smk"
include: "rules/resources.smk"


# A workflow that includes this one has its own first rule.
if MILL_IS_MAIN or MILL_IS_MODULE:

    rule all:
        input:
            default_targets,


include: "rules/plan.smk"
include: "rules/cluster.smk"
include: "rules/measure.smk"
include: "rules/encode.smk"
include: "rules/link.smk"
include: "rules/publish.smk"
include: "rules/verify.smk"
include: "rules/sheet.smk"


if MILL_IS_MAIN:

    report: "rules/report.rst"

    onsuccess:
        close_run(succeeded=True)

    onerror:
        close_run(succeeded=False)
