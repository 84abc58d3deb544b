"""torch.save's files, held to the tensors that were saved."""

import argparse
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from checkpoint_forms import opened
from fuzzing import fuzz

from weightmill.errors import WeightmillError
from weightmill.tensors.recipes import strided
from weightmill.tensors.recipes.tensor import Stored

BOTH_FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
CUBE = torch.arange(4.0 * 6 * 10).view(4, 6, 10)
VIEWS = {
    "whole": CUBE,
    "offset": CUBE[2],
    "scalar": CUBE[1, 2, 3],
    "empty": CUBE[:, :0],
    "transposed": CUBE[1].T,
    "columns": CUBE[1, :, 3:7],
    "transposed columns": CUBE[1, :, 3:7].T,
    "steps": CUBE[::2, 1::2, ::3],
    "column": CUBE[3, :, 9],
    "stack of transposes": CUBE.mT,
    "permuted": CUBE.permute(2, 0, 1),
    "expanded": CUBE[0, 0].expand(3, 10),
    "parameter": torch.nn.Parameter(CUBE[3]),
    "bf16": CUBE.bfloat16()[1:, :, ::2],
    "int": CUBE.long()[1],
    "bool": CUBE > 7,
}


def save(value, path, zipped=True):
    torch.save(value, path, _use_new_zipfile_serialization=zipped)
    return path


def assert_same(tensors, state):
    assert tensors.keys() == state.keys()
    for name, expected in state.items():
        values = tensors[name].load()
        assert values.dtype.name == str(expected.dtype).removeprefix("torch.")
        np.testing.assert_array_equal(
            values.astype(np.float64), expected.detach().double().numpy(), name, strict=True
        )


def repack(path, compression=zipfile.ZIP_STORED, **records):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in reversed(archive.namelist())}
    contents |= {f"{path.stem}/{name}": data for name, data in records.items()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


@BOTH_FORMATS
@pytest.mark.parametrize("most_at_once", [1 << 20, 7])
def test_views_of_shared_storage(tmp_path, zipped, most_at_once, monkeypatch):
    monkeypatch.setattr(strided, "_MOST_READ_AT_ONCE", most_at_once)
    tensors = opened(save(VIEWS, tmp_path / "model.pt", zipped)).tensors
    assert_same(tensors, VIEWS)
    assert isinstance(tensors["offset"], Stored)
    for name in ("steps", "permuted", "stack of transposes", "transposed columns"):
        expected = VIEWS[name].flatten(0, -2)[1:4, 1:3]
        np.testing.assert_array_equal(tensors[name].read(range(1, 4), range(1, 3)), expected)


def test_fp8(tmp_path):
    state = {str(t): CUBE.to(t) for t in (torch.float8_e4m3fn, torch.float8_e5m2)}
    assert_same(opened(save(state, tmp_path / "model.pt")).tensors, state)


def test_an_archive_that_another_program_repacked(tmp_path):
    assert_same(opened(repack(save(VIEWS, tmp_path / "model.pt"))).tensors, VIEWS)


@pytest.mark.parametrize("keys", [["state_dict"], ["model"], ["module"], ["model", "state_dict"]])
def test_wrappers_and_prefixes(tmp_path, keys):
    saved = {"module._orig_mod.a.weight": CUBE, "module.b._orig_mod.module.weight": CUBE[0]}
    for key in keys:
        saved = {"step": torch.tensor(7), "optimizer": {"state": {0: {"m": CUBE}}}, key: saved}
    tensors = opened(save(saved, tmp_path / "model.pt")).tensors
    assert_same(tensors, {"a.weight": CUBE, "b.module.weight": CUBE[0]})


@BOTH_FORMATS
def test_opening_reads_no_weights_and_reading_needs_no_torch(tmp_path, zipped):
    path = save({"w": torch.ones(2048, 2048).T}, tmp_path / "model.pt", zipped)

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    opened(path)  # imports are reads too
    before, tensor = bytes_read(), opened(path).tensors["w"]
    assert bytes_read() - before < path.stat().st_size / 50
    job = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load().sum(), *sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", job], input=pickle.dumps(tensor))
    assert float(printed.split()[0]) == 2048 * 2048
    assert b"torch" not in printed.split()


def test_a_strided_tensor_is_read_in_bounded_memory(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(256 << 20)
    tensor = strided.view("w", "F32", (8192, 128), (8192, 64), str(tmp_path / "sparse"), 0)
    tracemalloc.start()
    try:
        assert sum(chunk.size for chunk in tensor.chunks()) == tensor.size
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@BOTH_FORMATS
def test_code_is_refused_and_not_run(tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    with pytest.raises(WeightmillError, match=r"model.pt is a pickle that would run code \(.*open"):
        opened(save({"w": CUBE, "x": Trap()}, tmp_path / "model.pt", zipped))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"model": {"w": CUBE}, "args": argparse.Namespace()}, "argparse.Namespace"),
        (torch.nn.Linear(2, 2), "would run code"),
        ({"ema": {"w": CUBE}}, "no state dict.*'ema'"),
        ([CUBE], "no state dict"),
        ({"w": CUBE.to("meta")}, "w in .* is not a plain dense tensor"),
        ({"w": CUBE._neg_view()}, "w in .* is not a plain dense tensor"),
        ({"w": CUBE.to(torch.complex128)}, "complex128"),
        ({"w": CUBE, "module.w": CUBE}, "holds w twice"),
    ],
)
def test_what_is_no_state_dict_is_refused(tmp_path, saved, message):
    with pytest.raises(WeightmillError, match=message):
        opened(save(saved, tmp_path / "model.pt"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"constants.pkl": b""}, "TorchScript"),
        ({"data/0": b"short"}, "w is out of range of its storage"),
    ],
)
def test_an_archive_that_cannot_be_read_in_place_is_refused(tmp_path, change, message):
    with pytest.raises(WeightmillError, match=message):
        opened(repack(save({"w": CUBE}, tmp_path / "model.pt"), **change))


@BOTH_FORMATS
def test_truncation(tmp_path, zipped):
    path = save({"w": CUBE}, tmp_path / "model.pt", zipped)
    data = path.read_bytes()
    for length in (0, 30, 200, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(WeightmillError, match=r"model\.pt is truncated"):
            opened(path)


def test_without_torch_the_install_command_is_given(tmp_path, monkeypatch):
    path = save({"w": CUBE}, tmp_path / "model.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(WeightmillError, match="pip install torch"):
        opened(path)


@BOTH_FORMATS
def test_fuzzed_pickles(tmp_path, zipped):
    path = save({"a": torch.ones(2, 3).T, "b": torch.ones(3)}, tmp_path / "model.pt", zipped)
    outcome = fuzz("checkpoint_forms:opened", path, runs=1000)
    assert outcome["parsed"] and outcome["refused"]
