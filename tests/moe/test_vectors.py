"""values.sha256 digests what the expected files hold: JSON values and tensors, in any order."""

import hashlib
import json

from fp8_models import load, read_json, signatures
from safetensors.torch import load_file
from support import VECTORS, build, sha256


def expected(prefix):
    lines = map(str.split, (VECTORS / "values.sha256").read_text().splitlines())
    return {name.removeprefix(prefix): digest for digest, name in lines if name.startswith(prefix)}


def of_value(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_file(path):
    if path.suffix == ".safetensors":
        return of_value(signatures(load_file(path)))
    return of_value(read_json(path)) if path.suffix == ".json" else sha256(path)


def of_folder(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "SHA256SUMS")
    return {str(path.relative_to(folder)): of_file(path) for path in paths}


def test_bf16(tmp_path):
    output = build(tmp_path, "bf16", source=VECTORS / "fp8-mtp/source")
    assert of_value(signatures(load(output))) == expected("fp8-mtp/")["dequantized.safetensors"]


def test_merged(tmp_path):
    vector = VECTORS / "fp8-mtp"
    output = build(tmp_path, "merged", source=vector / "source", quantized=vector / "quantized")
    assert of_folder(output) == expected("fp8-mtp/merged/")


def test_experts(tmp_path):
    output = build(tmp_path, "experts", source=VECTORS / "experts/source")
    assert of_folder(output) == expected("experts/")
