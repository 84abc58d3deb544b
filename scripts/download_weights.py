import package  # noqa: F401

from weightmill.workflow.download import download_weights
from weightmill.workflow.job import run

run(lambda job: download_weights(job.build))
