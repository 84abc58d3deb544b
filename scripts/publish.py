import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.publish import publish

run(lambda job: publish(job.build), alone=None)  # The old output is gone, so this must not wait.
