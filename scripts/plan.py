import gc

import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.planning import make_plan

gc.disable()  # A layout is many small objects and no garbage. Collecting takes a third of the time.
run(lambda job: make_plan(job.build, job.threads))
