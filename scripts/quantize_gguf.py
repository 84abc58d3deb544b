import package  # noqa: F401

from weightmill.pipeline.job import run
from weightmill.pipeline.quantize import quantize_gguf

run(lambda job: quantize_gguf(job.build, job.threads))
