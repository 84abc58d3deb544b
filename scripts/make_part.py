import package  # noqa: F401

from weightmill.pipeline.encode import make_part
from weightmill.pipeline.job import run

run(lambda job: make_part(job.build, job.number))
