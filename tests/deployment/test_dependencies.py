"""pyproject.toml, the lock file and envs/ agree with each other and with the source."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

import yaml
from installs import PROJECT, closure
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from support import ROOT

EXTRAS = PROJECT["optional-dependencies"]
DECLARED = [*PROJECT["dependencies"], *(text for extra in EXTRAS.values() for text in extra)]
FOR_USERS = [*PROJECT["dependencies"], *EXTRAS["verify"], *EXTRAS["mlx"], *EXTRAS["bitsandbytes"]]
# transformers holds the lock file back. test_installed.py tries these major versions.
NEWER_THAN_LOCKED = {"tokenizers": 1}
GPU_LIBRARY = re.compile(r"(nvidia|cuda)-|triton$")


def pins(lines):
    pairs = [line.split("==") for line in lines if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in pairs}


def locked():
    return pins((ROOT / "requirements.lock").read_text().splitlines())


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imports():
    """Each file of the source, with the full name of each thing that it imports."""
    for path in [*(ROOT / "src").rglob("*.py"), *(ROOT / "scripts").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def imported_libraries():
    modules = {name.split(".")[0] for _, name in imports()}
    ours = {"weightmill", *(path.stem for path in (ROOT / "scripts").glob("*.py"))}
    owners = packages_distributions()
    foreign = modules - ours - sys.stdlib_module_names
    return {canonicalize_name(min(owners.get(module, [module]), key=len)) for module in foreign}


def test_the_lock_file_pins_everything_that_is_needed():
    needed = {name for name in closure(DECLARED) if not GPU_LIBRARY.match(name)}
    assert needed - set(locked()) == set()


def test_the_locked_versions_are_ones_that_the_project_allows():
    for requirement in map(Requirement, DECLARED):
        assert locked()[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_lock_file_names_no_host_path_or_local_build():
    assert not re.search(r"[/@+]", " ".join([*locked(), *locked().values()]))


def test_the_source_imports_the_declared_libraries_and_no_others():
    declared = names(FOR_USERS)
    # Snakemake's --report needs pygments, and does not ask for it.
    assert imported_libraries() | {"snakemake", "pygments"} == declared


def test_users_get_no_major_version_that_has_not_been_tried():
    for requirement in map(Requirement, FOR_USERS):
        name = canonicalize_name(requirement.name)
        tried = NEWER_THAN_LOCKED.get(name, Version(locked()[name]).major)
        assert f"{tried + 1}.0" not in requirement.specifier, requirement
        assert all(clause.operator != "==" for clause in requirement.specifier), requirement


def test_one_module_uses_tokenizers_and_none_a_private_part_of_the_hubs_library():
    found = list(imports())
    assert {path.name for path, name in found if name.startswith("tokenizers")} == {"library.py"}
    assert [name for _, name in found if name.startswith("huggingface_hub") and "._" in name] == []


def test_the_conda_environment_has_the_locked_versions():
    definition = yaml.safe_load((ROOT / "envs" / "weightmill.yaml").read_text())
    wanted = pins(definition["dependencies"][-1]["pip"])
    assert wanted == {name: locked()[name] for name in wanted}
