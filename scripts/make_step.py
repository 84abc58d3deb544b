import package  # noqa: F401

from weightmill.workflow.job import run
from weightmill.workflow.steps import make_step

# Freeing one large block stops glibc from handing each window's pages back to the kernel.
bytes(16 << 20)
run(lambda job: make_step(job.build, job.output.name, job.threads), alone=False)
