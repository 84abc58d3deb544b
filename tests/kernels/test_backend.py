"""The extension is used when it was built from the sources beside it, and only then."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_cases import needs_c

from weightmill.tensors.kernels import backend

ROOT = Path(__file__).parents[2]
PROBE = """
import numpy
from weightmill.tensors.kernels import backend
from weightmill.tensors.kernels import q8
data = q8.quantize_q8(numpy.float32([1, -2]))
print(backend.active(), data.tobytes().hex(), backend.twin_reason())
"""
ENCODED = "00404081"


@pytest.fixture
def checkout(tmp_path):
    """The kernels alone, with setup.py and whatever extension is built here."""
    package = tmp_path / "src/weightmill"
    shutil.copytree(Path(backend.__file__).parent, package / "tensors/kernels")
    for name in ("__init__.py", "dtypes.py", "errors.py", "workflow_files.py"):
        shutil.copy(ROOT / "src/weightmill" / name, package)
    for name in ("setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def run(checkout, *args, **variables):
    environment = {**os.environ, "PYTHONPATH": str(checkout / "src"), **variables}
    command = [sys.executable, *args]
    return subprocess.check_output(command, cwd=checkout, env=environment, text=True)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_c_is_on_by_default(monkeypatch):
    monkeypatch.delenv("WEIGHTMILL_KERNELS", raising=False)
    assert (backend.active(), backend.twin_reason()) == ("c", None)


def test_the_variable_forces_the_twins(monkeypatch):
    monkeypatch.setenv("WEIGHTMILL_KERNELS", "numpy")
    assert (backend.active(), backend.native("cast")) == ("numpy", None)
    assert "WEIGHTMILL_KERNELS" in backend.twin_reason()


@needs_c
@pytest.mark.parametrize("name", ["fp8.c", "kernels.h"])
def test_a_stale_extension_is_not_used(checkout, name):
    assert run(checkout, "-c", PROBE).startswith(f"c {ENCODED}")
    with (checkout / "src/weightmill/tensors/kernels" / name).open("a") as file:
        file.write("\n")
    assert run(checkout, "-c", PROBE).startswith(f"numpy {ENCODED} The C extension was built from")


@needs_c
def test_without_a_compiler_the_build_succeeds_and_the_twins_serve(checkout):
    (checkout / "src/weightmill/tensors/kernels/_native.abi3.so").unlink()
    run(checkout, "setup.py", "build_ext", "--inplace", CC="no-such-compiler")
    assert run(checkout, "-c", PROBE).startswith(f"numpy {ENCODED} The C extension is not built")


@needs_c
def test_an_edit_that_keeps_its_mtime_is_compiled_and_a_touch_is_not(checkout):
    source = checkout / "src/weightmill/tensors/kernels/q8.c"
    extension = source.with_name("_native.abi3.so")
    inode, before = extension.stat().st_ino, source.stat()
    source.touch()
    run(checkout, "setup.py", "build_ext", "--inplace")
    assert extension.stat().st_ino == inode

    source.write_text(source.read_text().replace("scale * 127", "scale * 126"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    run(checkout, "setup.py", "build_ext", "--inplace")
    assert run(checkout, "-c", PROBE).startswith("c 00403f82")
