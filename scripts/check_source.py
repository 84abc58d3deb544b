import gc

import package  # noqa: F401

from weightmill.pipeline.check import check_source
from weightmill.pipeline.job import run

gc.disable()  # A layout is many small objects and no garbage. Collecting takes a third of the time.
run(lambda job: check_source(job.build))
