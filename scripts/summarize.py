import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.summary import summarize

run(lambda job: summarize(job.build.state, job.output))
