"""Builds the C kernels and packs the workflow. Everything else is declared in pyproject.toml."""

import os
import runpy
import shutil
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

WORKFLOW_FOLDERS = ("rules", "scripts", "config", "envs", "profiles")
KERNELS = Path("src/weightmill/tensors/kernels")
STAMP = runpy.run_path(str(KERNELS / "stamp.py"))
DIGEST = STAMP["source_digest"](KERNELS)

NATIVE = Extension(
    "weightmill.tensors.kernels._native",
    sources=sorted(path.as_posix() for path in KERNELS.glob("*.c")),
    depends=sorted(path.as_posix() for path in KERNELS.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("SOURCE_DIGEST", f'"{DIGEST}"')],
    extra_compile_args=STAMP["FLAGS"],
    libraries=["m"],
    py_limited_api=True,
    # Without a compiler the install goes on, and the NumPy twins serve.
    optional=True,
)


class BuildKernels(build_ext):
    def run(self) -> None:
        # The digest decides whether to compile. Timestamps would miss a checkout of older sources.
        built = Path(self.get_ext_fullpath(NATIVE.name))
        if not (built.exists() and DIGEST.encode() in built.read_bytes()):
            self.force = True
            super().run()

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        """Replace the extension in one step: running jobs may be loading it."""
        partial = f"{outfile}.{os.getpid()}.so"
        shutil.copy(infile, partial)
        os.replace(partial, outfile)
        return outfile, True


class BuildPackage(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "weightmill")
        # What an earlier build left would otherwise be packed too.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        if self.editable_mode:
            return
        workflow = package / "bundled"
        for folder in WORKFLOW_FOLDERS:
            shutil.copytree(folder, workflow / folder, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy("Snakefile", workflow)


setup(
    ext_modules=[NATIVE],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildPackage},
    # The default, build/, is the name of a script here.
    options={"build": {"build_base": ".build"}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
