import package  # noqa: F401

from weightmill.pipeline.job import run
from weightmill.pipeline.summary import summarize

run(lambda job: summarize(job.build))
