import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.source import hash_tensors

run(lambda job: hash_tensors(job.build, job.output, job.threads), alone=False)
