"""Digests of all that shapes a result, apart from the content of its inputs."""

from pathlib import Path

from weightmill.settings import Settings
from weightmill.store.code import package_digest
from weightmill.store.digests import digest_of
from weightmill.store.libraries import version
from weightmill.store.signatures import signature
from weightmill.targets import REVISIONS, Target, needs_llama_quantize
from weightmill.workflow_files import WORKFLOW

LIBRARIES = ("gguf", "ml_dtypes", "numpy", "sentencepiece", "tokenizers")
# Subpackages that shape no verdict, and those that shape no output either.
NOT_IN_VERDICTS = ("cli", "comparison", "report", "bundled")
NOT_IN_OUTPUTS = (*NOT_IN_VERDICTS, "runtime", "verification")


def of_output(target: Target, settings: Settings, uses_conda: bool) -> str:
    names = (*target.settings, *target.inputs, *(REVISIONS[name] for name in target.inputs))
    programs: list[Path] = []
    if needs_llama_quantize(target, settings) and not uses_conda:
        from weightmill.workflow.quantize import program_files

        programs = program_files()
    return digest_of(
        target.name,
        [getattr(settings, name) for name in names],
        settings.cache_dir,  # which pins the hub's revisions
        package_digest(NOT_IN_OUTPUTS),
        [version(name) for name in LIBRARIES],
        [signature(path) for path in programs],
        _environments(uses_conda),
    )


def of_verdict(target: str, settings: Settings, uses_conda: bool) -> str:
    from weightmill.verification.tools import available

    tools = available(target, settings)
    return digest_of(target, tools, package_digest(NOT_IN_VERDICTS), _environments(uses_conda))


def _environments(uses_conda: bool) -> list[bytes]:
    files = sorted((WORKFLOW / "envs").iterdir()) if uses_conda else []
    return [path.read_bytes() for path in files]
