"""Every rule's command: STATE FUNCTION OUTPUT THREADS LOG."""

import sys

import package  # noqa: F401

from weightmill.workflow.job import main

main(*sys.argv[1:])
