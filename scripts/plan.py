import gc

import package  # noqa: F401

from weightmill.workflow.job import Job, run
from weightmill.workflow.prehashing import prehashing


def plan(job: Job) -> None:
    with prehashing(job.build, job.threads):
        from weightmill.workflow.planning import make_plan  # and NumPy, while the hashing runs

        make_plan(job.build, job.threads)


gc.disable()  # A layout is many small objects and no garbage. Collecting takes a third of the time.
run(plan)
