import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.verdict import verify_output

run(lambda job: verify_output(job.build), alone=False)
