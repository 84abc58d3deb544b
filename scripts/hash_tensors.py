import package  # noqa: F401

from weightmill.pipeline.hashing import hash_tensors
from weightmill.pipeline.job import run

run(lambda job: hash_tensors(job.build, job.number, job.threads))
