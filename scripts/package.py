"""Importing this makes `weightmill` the package that belongs to this workflow."""

import signal
import sys
from pathlib import Path

WORKFLOW = Path(__file__).absolute().parent.parent

if (WORKFLOW / "src" / "weightmill").is_dir():
    sys.path.insert(0, str(WORKFLOW / "src"))
else:
    # An installed package holds the workflow. Its folder comes last, so that a job in a conda
    # environment takes all else from that environment.
    sys.path.append(str(WORKFLOW.parent.parent))

if __name__ == "package":  # in a job, where Ctrl-C during the imports would print a traceback
    signal.signal(signal.SIGINT, signal.SIG_DFL)
