"""`weightmill verify`: hold a file of any format that we write to its source, whoever made it."""

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightmill.cli.terminal import print_json, print_lines, table
from weightmill.configuration.values import absolute, resolve
from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources
from weightmill.formats.provenance import read_provenance
from weightmill.settings import Settings
from weightmill.sources.checkpoints.suggestions import similar_path
from weightmill.targets import REVISIONS, TARGETS
from weightmill.verification.checks import Recognised
from weightmill.verification.folders import SUMS, sha256
from weightmill.verification.tools import CHECKS
from weightmill.verification.verify import checks_of, verify

EXIT_STATUS = {"passed": 0, "failed": 1, "incomplete": 3}
INNER_PROVENANCE = "provenance.json"
# Those that no file shows. Each flag is the setting of its name.
SETTINGS = {
    "source": ("S", "what the file was made from: a checkpoint, an adapter, a hub id or a GGUF"),
    "revision": ("REVISION", "the source's, on the hub"),
    "adapter": ("A", "a LoRA that was merged into the source"),
    "adapter_revision": ("REVISION", "the adapter's, on the hub"),
    "quantized": ("Q", "the checkpoint that a merged folder adds MTP layers to"),
    "quantized_revision": ("REVISION", "that checkpoint's, on the hub"),
    "context_length": ("TOKENS", "the context, if it was lowered on purpose"),
    "task": ("TASK", "generate, embed or rerank, if the source does not show it"),
    "gguf_pre_tokenizer": ("NAME", "llama.cpp's name for it, if weightmill does not recognise it"),
    "chat_template": ("FILE", "the Jinja template that took the place of the source's"),
    "eos_token": ("TOKEN", "the token that was made to end a turn"),
    "accept": ("LOSSES", "the losses in spite of which the file was built"),
    "verify_memory": ("SIZE", "the memory that running the model may take"),
}
# A figure of each check that says how near the file is to the source.
HEADLINES = {
    "tensors": "{tensors:,} tensors, relative error {relative_error:.2g}",
    "widening": "{tensors} packed tensors as in {reference}",
    "configuration": "{fields} fields",
    "vocabulary": "{tokens:,} tokens",
    "token_ids": "{same_ids} of {prompts} prompts as in {reference}",
    "logits": "KL divergence {kl_divergence:.2g}, same top token at {top1_agreement:.1%}",
    "embeddings": "least cosine {least_cosine:.5f}",
    "scores": "largest difference {largest_score_error:.2g}",
    "generation": "same top token at {top1_agreement:.1%}",
    "transcript": "word error rate {word_error_rate:.0%}",
    "ollama": "{conversations} conversations as in the source's template",
    "picture": "least cosine {least_cosine:.5f}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file or folder of a format that we write")
    for name, (metavar, text) in SETTINGS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, metavar=metavar, help=text, required=name == "source")
    parser.add_argument(
        "--json", action="store_true", help="print the result as verify.json has it"
    )
    parser.add_argument(
        "--allow-incomplete", action="store_true", help="exit with 0 if no check that ran failed"
    )
    parser.epilog = (
        "Exits with 0 if the file passes, 1 if it fails, 2 on an error, and 3 if no check failed "
        "but some could not run."
    )


def main(args: argparse.Namespace) -> int:
    path = Path(absolute(args.file, Path.cwd()))
    if not path.exists():
        raise WeightmillError(f"There is no folder or file {args.file}.{similar_path(path)}")
    given = {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}
    if empty := [name for name, value in given.items() if not value.strip()]:
        raise WeightmillError(f"--{empty[0].replace('_', '-')} is empty.")
    with TemporaryDirectory(prefix="weightmill-") as pins:
        settings = resolve({**given, "cache_dir": pins}, Path.cwd())
        target, shown = _recognised(path, settings)
        unless_given = {**shown, **_recorded(path, target, settings)}
        settings = replace(settings, **{k: v for k, v in unless_given.items() if k not in given})
        document = verify(target, path, Sources(settings), settings, foreign=True)
    if args.json:
        print_json(document)
    else:
        print_lines(_lines(args.file, document))
    return 0 if args.allow_incomplete and document["passed"] else EXIT_STATUS[document["status"]]


def _recognised(path: Path, settings: Settings) -> Recognised:
    """The first format that knows the file."""
    for name in CHECKS:
        try:
            found: Recognised | None = checks_of(name).recognise(path, settings)
        except WeightmillError:  # It is of this format, and the checks will say how it is damaged.
            if not os.access(path, os.R_OK):
                raise
            return Recognised(name, {"dtype": "unknown"})
        if found:
            return found
    raise WeightmillError(
        f"{path} is none of the formats that weightmill writes: GGUF, .pap, an ncnn file, a "
        "whisper.cpp model, or a folder of safetensors or of experts."
    )


def _provenance(path: Path) -> Mapping[str, Any] | None:
    """That beside the file, if it is of these bytes, or that inside a folder."""
    beside = path.with_name(f"{path.name}.provenance.json")
    summed = path / SUMS if path.is_dir() else path
    if not summed.is_file():
        return None
    if beside.is_file() and (recorded := read_provenance(beside))["sha256"] == sha256(summed):
        return recorded
    # The check of the folder's checksums covers this one.
    return read_provenance(path / INNER_PROVENANCE) if (path / INNER_PROVENANCE).is_file() else None


def _recorded(path: Path, target: str, settings: Settings) -> dict[str, Any]:
    """The settings and hub commits that the file's provenance records."""
    if (recorded := _provenance(path)) is None:
        return {}
    # The file may come from anyone, so it chooses no path and only its target's own settings.
    own = {n: recorded["settings"].get(n) for n in (*TARGETS[target].settings, "accept")}
    values = {name: value for name, value in own.items() if value not in (None, "", [])}
    for role, revision in REVISIONS.items():
        origin = recorded["inputs"].get(role)
        if origin and origin["repo"] and origin["repo"] == getattr(settings, role):
            values[revision] = origin["commit"]
    checked = resolve(values, Path.cwd())
    return {name: getattr(checked, name) for name in values}


def _lines(file: str, document: Mapping[str, Any]) -> Iterator[str]:
    checks = document["checks"]
    yield from table([(check["name"], check["status"], _detail(check)) for check in checks])
    yield from (f"Accepted loss {loss}: {text}" for loss, text in document["accepted"].items())
    if not document["passed"]:
        yield f"{file} failed verification."
    elif skipped := [check["name"] for check in checks if check["status"] == "not run"]:
        yield f"The verification of {file} is incomplete. Not run: {', '.join(skipped)}."
    else:
        yield f"{file} passed every check."


def _detail(check: Mapping[str, Any]) -> str:
    if check["status"] == "passed":
        with suppress(KeyError, TypeError):  # a format may have figures of its own
            return HEADLINES[check["name"].rpartition(" ")[2]].format(**check["figures"])
    return " ".join((check["reason"] or "").split()) if check["status"] == "failed" else ""
