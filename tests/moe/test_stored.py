"""The folders in stored/ were written by release 0.1. Every later release must open them."""

import shutil
from pathlib import Path

import fp8_models as fp8
import pytest
import torch
from fp8_models import PROJECTIONS, files_of
from support import build

from weightmill.formats.experts import read as experts_reader

STORED = Path(__file__).parent / "stored"
EXPERT = "model.layers.0.mlp.experts.1"


def inputs(folder):
    """One layer and one MTP layer, of values that are exact in FP8 and in 4 bits."""
    tensors = {}
    modules = [f"0.mlp.experts.{e}.{projection}" for e in range(2) for projection in PROJECTIONS]
    for number, module in enumerate([*modules, "1.self_attn.o_proj"]):
        codes = ((torch.arange(32 * 32) * 7 + number) % 16 - 8).reshape(32, 32)
        tensors[f"model.layers.{module}.weight"] = codes.float().to(torch.float8_e4m3fn)
        tensors[f"model.layers.{module}.weight_scale_inv"] = torch.tensor([[2.0**-number]])
    config = fp8.fp8_config({"num_hidden_layers": 1, "num_nextn_predict_layers": 1})
    source = fp8.save(folder / "source", tensors, config, shards=3)
    quantized = fp8.dropped_mtp(folder / "quantized", source)
    experts = {"expert_group_size": 32, "expert_layouts": "files,buffers,blobs"}
    return {"source": source, "quantized": quantized, **experts}


@pytest.mark.parametrize("target", ["bf16", "merged", "experts"])
def test_a_build_gives_the_stored_bytes(tmp_path, target):
    assert files_of(build(tmp_path, target, **inputs(tmp_path))) == files_of(STORED / target)


@pytest.mark.parametrize(
    ("target", "role"), [("bf16", "source"), ("merged", "quantized"), ("experts", "source")]
)
def test_a_stored_folder_is_an_input_that_gives_itself(tmp_path, target, role):
    settings = inputs(tmp_path) | {role: shutil.copytree(STORED / target, tmp_path / "stored")}
    assert files_of(build(tmp_path, target, **settings)) == files_of(STORED / target)


@pytest.mark.parametrize("layout", ["files", "buffers", "blobs"])
def test_stored_experts_read_as_their_source(tmp_path, layout):
    expected = fp8.widen_all(fp8.load(inputs(tmp_path)["source"]))[f"{EXPERT}.down_proj.weight"]
    found = experts_reader.read(STORED / "experts", layout).weights["l0.moe.exp1.w2"].values
    assert found.load().tolist() == expected.tolist()
