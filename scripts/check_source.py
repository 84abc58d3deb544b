import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.source import check_source

run(lambda job: check_source(job.build, job.output))
