"""Digests of the code, libraries and programs that shape a result."""

import os
import shutil

from weightmill.settings import Settings
from weightmill.store.code import package_digest
from weightmill.store.digests import digest_of
from weightmill.store.libraries import version
from weightmill.store.signatures import signature
from weightmill.targets import Target, programs_of
from weightmill.workflow_files import WORKFLOW

LIBRARIES = ("gguf", "ml_dtypes", "numpy", "sentencepiece", "tokenizers")
# What shapes no verdict, and what shapes no output either.
NOT_IN_VERDICTS = ("bundled", "cli", "comparison", "report", "api.py")
NOT_IN_OUTPUTS = (*NOT_IN_VERDICTS, "verification", "verify.py")


def of_output(target: Target, settings: Settings, uses_conda: bool) -> dict[str, str]:
    """By the words for each, in a reason to rebuild."""
    programs = [shutil.which(name) for name in programs_of(target, settings).values()]
    return {
        "weightmill's code": package_digest(NOT_IN_OUTPUTS),
        "a library": digest_of([version(name) for name in LIBRARIES], environments(uses_conda)),
        "llama.cpp": digest_of([path and signature(os.path.realpath(path)) for path in programs]),
    }


def of_verdict(target: str, settings: Settings, uses_conda: bool) -> str:
    from weightmill.verification.tools import available

    tools = available(target, settings)
    return digest_of(target, tools, package_digest(NOT_IN_VERDICTS), environments(uses_conda))


def environments(uses_conda: bool) -> list[bytes]:
    files = sorted((WORKFLOW / "envs").iterdir()) if uses_conda else []
    return [path.read_bytes() for path in files]
