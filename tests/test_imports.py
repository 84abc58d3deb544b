"""Imports point one way, in the order that docs/architecture.md states, and never in a circle."""

import ast
import graphlib
import re
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest
from snakemake.parser import parse
from support import ROOT

PACKAGE = ROOT / "src" / "weightmill"


def layers():
    text = (ROOT / "docs" / "architecture.md").read_text()
    rows = text.partition("| Package | Job |")[2].partition("\n\n")[0].splitlines()[2:]
    return [re.findall(r"`(.+?)`", row.split("|")[1]) for row in rows]


def layer_of(name, table):
    """A file can be named apart from its folder, so the longest pattern that matches holds."""

    def matches(pattern):
        if pattern.endswith("/"):
            return name.startswith(pattern)
        return PurePosixPath(f"/{name}").match(f"/{pattern}")

    found = [(len(each), n) for n, row in enumerate(table) for each in row if matches(each)]
    return max(found)[1]


def nodes(tree, with_types):
    yield tree
    is_types = isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING"
    for child in tree.orelse if is_types and not with_types else ast.iter_child_nodes(tree):
        yield from nodes(child, with_types)


def imported(source, with_types=True):
    """Our files that the source imports, also inside functions."""
    modules = set()
    for node in nodes(ast.parse(source), with_types):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            modules |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    ours = (name.split(".")[1:] for name in modules if name.startswith("weightmill."))
    return {file for steps in ours if (PACKAGE / (file := "/".join(steps) + ".py")).is_file()}


def graph(with_types=True):
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {name: imported(path.read_bytes(), with_types) for name, path in files.items()}


def test_every_form_of_import_is_seen():
    source = (
        "import weightmill.errors as e\n# import weightmill.api\n"
        "def f():\n    from weightmill import (\n text,\n targets)\n"
        "    from weightmill.cli.main import main\n"
    )
    assert imported(source) == {"errors.py", "text.py", "targets.py", "cli/main.py"}


def test_a_package_imports_only_those_above_it():
    table = layers()
    pairs = [(name, other) for name, others in graph().items() for other in others]
    assert [pair for pair in pairs if layer_of(pair[1], table) > layer_of(pair[0], table)] == []


def test_no_import_goes_in_a_circle():
    """Two classes may name each other in annotations."""
    graphlib.TopologicalSorter(graph(with_types=False)).prepare()


def as_python(path):
    """What Snakemake makes of a file of rules, without running it."""
    workflow = SimpleNamespace(sourcecache=SimpleNamespace(open=lambda _: path.open()))
    file = SimpleNamespace(get_path_or_uri=lambda secret_free: str(path))
    return ast.parse(parse(file, workflow, {})[0])


def intrusions(tree):
    """Private attributes, and assignments to Snakemake's workflow or to a class."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_foreign = re.match(r"workflow\.|[A-Z][a-z]", text := ast.unparse(node))
            is_private = re.match("_[a-z]", node.attr) or node.attr == "forcefiles"
            if is_private or (is_foreign and not isinstance(node.ctx, ast.Load)):
                yield text
        elif isinstance(node, ast.Name) and node.id == "setattr":
            yield node.id


@pytest.mark.parametrize("line", ["Job.x += 1", "a, workflow.dag.b = c", "workflow._x()"])
def test_a_patch_is_seen(tmp_path, line):
    (tmp_path / "a.smk").write_text(f"onstart:\n    {line}\n")
    assert len(list(intrusions(as_python(tmp_path / "a.smk")))) == 1


def test_the_rules_patch_nothing_and_read_the_command_line_once():
    trees = [as_python(path) for path in (ROOT / "Snakefile", *ROOT.glob("rules/*.smk"))]
    assert [found for tree in trees for found in intrusions(tree)] == []
    attributes = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
    assert [ast.unparse(node) for node in attributes].count("sys.argv") <= 1
