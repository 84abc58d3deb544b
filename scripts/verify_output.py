import package  # noqa: F401

from weightmill.pipeline.job import run
from weightmill.pipeline.verdict import verify_output

run(lambda job: verify_output(job.build))
