import package  # noqa: F401

from weightmill.workflow.encode import make_part
from weightmill.workflow.job import run

# Freeing one large block stops glibc from handing each window's pages back to the kernel.
bytes(16 << 20)
run(lambda job: make_part(job.build, job.number))
