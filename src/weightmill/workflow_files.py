"""Where the Snakefile and its folders are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package. In a checkout they are at the top.
WORKFLOW = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent.parent
SNAKEFILE = str(WORKFLOW / "Snakefile")
STATE = Path(".snakemake", "weightmill")  # in the working folder. All of it is disposable.
