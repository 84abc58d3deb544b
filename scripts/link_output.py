import package  # noqa: F401

from weightmill.pipeline.job import run
from weightmill.pipeline.link import link_output

run(lambda job: link_output(job.build))
