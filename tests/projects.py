"""Small sources for tests of the workflow, and the edits that people make to them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, VECTORS, expected_sha256, require, run, sha256

PART_RULES = ("serialize_weights", "export_tokenizer", "emit_graph")
PART_RULES += ("dequantize_fp8", "merge_mtp", "pack_experts")
NATIVE = VECTORS / "pap-native" / "source"
LLAMA = VECTORS / "llama-gqa" / "source"
FP8 = VECTORS / "fp8-mtp" / "source"
PAP = "output/model.pap"


def native_sha256(dtype):
    return expected_sha256(f"pap-native/model-{dtype}.pap")


def copy_of(source, folder):
    return Path(shutil.copytree(source, folder))


def parts(run):
    """The jobs that encoded a part, by rule."""
    return {rule: count for rule, count in run.jobs.items() if rule in PART_RULES}


def refusal(result):
    """The one plain message of a failed run."""
    assert result.returncode != 0 and "Traceback" not in result.text, result.text
    assert result.text.count("\nerror: ") + result.text.startswith("error: ") == 1, result.text
    return result.text.rpartition("error: ")[2].partition("\n\n")[0]


def edit_tensor(shard, layer=1):
    """Flip the lowest bit of a matrix's second byte, leaving the size and the mtime as they are."""
    status = os.stat(shard)
    with open(shard, "r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        name = next(n for n in header if f".{layer}." in n and len(header[n]["shape"]) == 2)
        position = 8 + size + header[name]["data_offsets"][0] + 2
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x40]), position)
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    return name


def damage(path):
    """Change one byte in the middle, leaving the size and the mtime as they are."""
    status = os.stat(path)
    os.chmod(path, status.st_mode | 0o200)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, status.st_size // 2)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), status.st_size // 2)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cached_parts(cache):
    """The largest first."""
    files = [path for path in (Path(cache) / "parts").iterdir() if not path.suffix]
    return sorted(files, key=lambda path: -path.stat().st_size)


def assert_published(output):
    """sha256sum accepts the output's checksums, and its provenance agrees."""
    sums = output / "SHA256SUMS" if output.is_dir() else Path(f"{output}.sha256")
    subprocess.run(["sha256sum", "--quiet", "-c", sums.name], cwd=sums.parent, check=True)
    recorded = json.loads(Path(f"{output}.provenance.json").read_bytes())["sha256"]
    assert recorded == sha256(sums if output.is_dir() else output)
    return recorded


def copy_of_workflow(folder):
    """A checkout whose code a test may edit."""
    for name in ("src", "rules", "scripts", "config", "profiles", "envs"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Snakefile", folder)
    return folder


def with_own_mounts(script, line):
    """Run a command after a script, in a mount namespace that ends with them."""
    unshare = [require("unshare"), "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("this kernel allows no user namespace to mount in")
    return run([*unshare, "sh", "-c", f'{script} && exec "$@"', "sh", *line], check=False)
