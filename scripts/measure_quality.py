import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.programs import measure_quality

run(lambda job: measure_quality(job.build, job.output.name, job.threads), alone=False)
