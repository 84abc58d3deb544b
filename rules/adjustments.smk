# What this workflow changes in Snakemake itself, where no flag does it.

import gc
import os

from snakemake.dag import DAG
from snakemake.persistence import PersistenceBase

NO_RATE_LIMIT = 10_000  # the default profile's, because the flag cannot say "none"

# An `update` output is not deleted before its job, which is why we use the flag. But Snakemake
# would copy the whole model aside and back, and `publish` already replaces it in one rename.
PersistenceBase.backup_output = lambda self, path: None
PersistenceBase.restore_output = lambda self, path: os.path.lexists(path)

# After a failure, Snakemake would remove an empty output folder and its empty parents, and crash on
# one that is a mount point.
DAG.cleanup_workdir = lambda self: None

# Searching Snakemake's modules for garbage takes a fifth of a short run.
gc.freeze()


onstart:
    # Any limiter polls the scheduler, and its last timer holds the exit back by a second.
    limiter = workflow.scheduler.job_rate_limiter
    if limiter and limiter.max_jobs >= NO_RATE_LIMIT:
        workflow.scheduler.job_rate_limiter = None
