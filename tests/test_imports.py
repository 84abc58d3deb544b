"""Imports point one way, in the order that docs/architecture.md states."""

import re
from pathlib import PurePosixPath

from support import ROOT

from weightmill.store.code import imports

PACKAGE = ROOT / "src" / "weightmill"


def layers():
    text = (ROOT / "docs" / "architecture.md").read_text()
    rows = text.partition("| Package | Job |")[2].partition("\n\n")[0].splitlines()[2:]
    return [re.findall(r"`(.+?)`", row.split("|")[1]) for row in rows]


def layer_of(name, table):
    """The last row that matches, so that a file can be named apart from its folder."""

    def matches(pattern):
        if pattern.endswith("/"):
            return name.startswith(pattern)
        return PurePosixPath(f"/{name}").match(f"/{pattern}")

    return max(number for number, row in enumerate(table) if any(map(matches, row)))


def test_a_package_imports_only_those_above_it():
    table, upward = layers(), []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        for module in imports(path.read_bytes()):
            other = module.removeprefix("weightmill.").replace(".", "/") + ".py"
            is_ours = module.startswith("weightmill.") and (PACKAGE / other).is_file()
            if is_ours and layer_of(other, table) > layer_of(name, table):
                upward.append(f"{name} imports {other}")
    assert not upward


def test_the_rules_patch_nothing_and_read_the_command_line_once():
    text = "".join(path.read_text() for path in (ROOT / "Snakefile", *ROOT.glob("rules/*.smk")))
    assert "forcefiles" not in text and text.count("sys.argv") == 1
    assert not re.search(r"^\s*(workflow|[A-Z]\w*)\.[\w.]+ = |\._[a-z]", text, re.MULTILINE)
