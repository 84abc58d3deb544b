"""pyproject.toml, the lock file and envs/ agree with each other and with the source."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

import yaml
from installs import PROJECT, closure
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

EXTRAS = PROJECT["optional-dependencies"]
DECLARED = [*PROJECT["dependencies"], *(text for extra in EXTRAS.values() for text in extra)]
GPU_LIBRARY = re.compile(r"(nvidia|cuda)-|triton$")


def pins(lines):
    pairs = [line.split("==") for line in lines if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in pairs}


def locked():
    return pins((ROOT / "requirements.lock").read_text().splitlines())


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imported_libraries():
    modules = set()
    for path in [*(ROOT / "src").rglob("*.py"), *(ROOT / "scripts").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module.split(".")[0])
    ours = {"weightmill", *(path.stem for path in (ROOT / "scripts").glob("*.py"))}
    owners = packages_distributions()
    foreign = modules - ours - sys.stdlib_module_names
    return {canonicalize_name(owners.get(module, [module])[0]) for module in foreign}


def test_the_lock_file_pins_everything_that_is_needed():
    needed = {name for name in closure(DECLARED) if not GPU_LIBRARY.match(name)}
    assert needed - set(locked()) == set()


def test_the_locked_versions_are_ones_that_the_project_allows():
    for requirement in map(Requirement, DECLARED):
        assert locked()[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_lock_file_names_no_host_path_or_local_build():
    assert not re.search(r"[/@+]", " ".join([*locked(), *locked().values()]))


def test_the_source_imports_the_declared_libraries_and_no_others():
    declared = names([*PROJECT["dependencies"], *EXTRAS["verify"]])
    # Snakemake's --report needs pygments, and does not ask for it.
    assert imported_libraries() | {"snakemake", "pygments"} == declared


def test_the_conda_environment_has_the_locked_versions():
    definition = yaml.safe_load((ROOT / "envs" / "weightmill.yaml").read_text())
    wanted = pins(definition["dependencies"][-1]["pip"])
    assert wanted == {name: locked()[name] for name in wanted}
