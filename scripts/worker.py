"""The worker of one run: DESCRIPTOR EDITED TARGET..."""

import sys

import package  # noqa: F401

from weightmill.workflow.worker import serve

serve(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
