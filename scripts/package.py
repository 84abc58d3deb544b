"""Importing this makes `weightmill` the package that belongs to this workflow."""

import _signal  # type: ignore[import-not-found]
import os
import sys

WORKFLOW = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

if os.path.isdir(f"{WORKFLOW}/src/weightmill"):
    sys.path.insert(0, f"{WORKFLOW}/src")
else:
    # An installed package holds the workflow. Its folder comes last, so that a job in a conda
    # environment takes all else from that environment.
    sys.path.append(os.path.dirname(os.path.dirname(WORKFLOW)))

if __name__ == "package":  # in a job, where Ctrl-C would print a traceback
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
