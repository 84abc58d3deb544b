import package  # noqa: F401

from weightmill.pipeline.job import run
from weightmill.pipeline.publish import publish

run(lambda job: publish(job.build))
