import gc

import package  # noqa: F401

from weightmill.workflow.check import check_source
from weightmill.workflow.job import run

gc.disable()  # A layout is many small objects and no garbage. Collecting takes a third of the time.
run(lambda job: check_source(job.build))
