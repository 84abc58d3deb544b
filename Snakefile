import sys

from snakemake.utils import min_version

min_version("9.27.2")

sys.path.insert(0, f"{workflow.basedir}/scripts")
import package  # makes this workflow's own weightmill importable


include: "rules/adjustments.smk"
include: "rules/common.smk"
include: "rules/resources.smk"


if os.path.exists(CONFIG):

    configfile: CONFIG


RUN = start_run()


report: "rules/report.rst"


include: "rules/source.smk"
include: "rules/weights.smk"
include: "rules/tokenizer.smk"
include: "rules/graph.smk"
include: "rules/fp8.smk"
include: "rules/mtp.smk"
include: "rules/experts.smk"
include: "rules/link.smk"
include: "rules/publish.smk"
include: "rules/verify.smk"
include: "rules/sheet.smk"


rule all:
    default_target: True
    input:
        default_targets,


onsuccess:
    close(RUN, succeeded=True)


onerror:
    close(RUN, succeeded=False)
