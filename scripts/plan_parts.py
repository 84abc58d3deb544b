import gc

import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.plan import plan_parts

gc.disable()  # A layout is many small objects and no garbage. Collecting takes a third of the time.
run(lambda job: plan_parts(job.build, job.threads))
