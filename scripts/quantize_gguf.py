import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.quantize import quantize_gguf

run(lambda job: quantize_gguf(job.build, job.threads))
