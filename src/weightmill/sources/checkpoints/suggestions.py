"""What a mistyped path may have meant."""

import difflib
import os
from pathlib import Path


def similar_path(path: Path) -> str:
    """A sentence that suggests what a mistyped path meant, or nothing."""
    missing = path
    while missing.name and not os.path.lexists(missing.parent):
        missing = missing.parent
    try:
        near = difflib.get_close_matches(missing.name, sorted(os.listdir(missing.parent)), 1, 0.75)
    except OSError:
        return ""
    if not near or near[0] == missing.name:
        return ""
    return f" Did you mean {missing.parent / near[0] / path.relative_to(missing)}?"
