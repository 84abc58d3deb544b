import package  # noqa: F401

from weightmill.workflow.hashing import hash_tensors
from weightmill.workflow.job import run

run(lambda job: hash_tensors(job.build, job.number, job.threads))
