import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.link import link_output

run(lambda job: link_output(job.build, job.threads))
