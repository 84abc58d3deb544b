import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.steps import list_steps

run(lambda job: list_steps(job.build, job.output.stem))
