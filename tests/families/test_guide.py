"""docs/adding-a-family.md quotes code that the other tests run."""

import re

from support import ROOT

QUOTED = (
    "src/weightmill/models/olmo2.py",
    "tests/family_rows/dense.py",
)


def test_the_guides_code_is_the_real_code():
    page = (ROOT / "docs" / "adding-a-family.md").read_text()
    blocks = re.findall(r"(?s)```python\n(.*?)```", page)
    code = "".join((ROOT / name).read_text() for name in QUOTED)
    assert blocks
    assert [block for block in blocks if block not in code] == []
