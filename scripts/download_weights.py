import package  # noqa: F401

from weightmill.pipeline.download import download_weights
from weightmill.pipeline.job import run

run(lambda job: download_weights(job.build))
