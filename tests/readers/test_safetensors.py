"""Headers, held to the safetensors library."""

import pytest
import torch
from checkpoint_forms import edit_header, opened, save_shards
from fuzzing import fuzz
from safetensors.torch import save_file

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.safetensors import read_header

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8),
]
STATE = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4), "c": torch.zeros(0, 3)}


@pytest.fixture
def path(tmp_path):
    save_file(STATE, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def test_every_dtype_and_rank(tmp_path):
    shapes = [(), (5,), (0, 2), (2, 3, 4)]
    state = {f"{t} {s}": (torch.rand(s) * 9).to(t) for t in DTYPES for s in shapes}
    save_file(state, tmp_path / "all.safetensors")
    tensors = read_header(tmp_path / "all.safetensors")
    assert tensors.keys() == state.keys()
    for name, expected in state.items():
        assert tensors[name].shape == expected.shape
        assert tensors[name].load().dtype.name == str(expected.dtype).removeprefix("torch.")
        raw = expected.reshape(-1).view(torch.uint8).numpy().tobytes()
        assert tensors[name].load().tobytes() == raw


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"data_offsets": [20, 36]}, "offsets of b overlap those of a"),
        ({"data_offsets": [28, 44]}, "offsets of b are out of range"),
        ({"data_offsets": [-16, 0]}, "b has out-of-range offsets"),
        ({"data_offsets": [24.0, 40.0]}, "b has out-of-range offsets"),
        ({"data_offsets": [24]}, "b lacks a dtype, a shape or two offsets"),
        ({"shape": [5]}, "b has offsets .* 20 bytes of F32"),
        ({"shape": [-2, -2]}, "b has the impossible shape"),
        ({"shape": [1] * 16 + [4]}, "up to 16 axes"),
        ({"dtype": "F4"}, "b in .* has the dtype 'F4'. Those supported are F64"),
    ],
)
def test_a_bad_entry_is_named(path, entry, message):
    edit_header(path, lambda header: header["b"].update(entry))
    with pytest.raises(WeightmillError, match=message):
        read_header(path)


def test_bytes_that_no_tensor_claims_are_refused(path):
    edit_header(path, lambda header: header.pop("a"))
    with pytest.raises(WeightmillError, match="24 of its bytes belong to no tensor"):
        read_header(path)


def test_every_truncation_is_called_one(path):
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(WeightmillError, match="truncated"):
            read_header(path)


def test_fuzzed_headers(path):
    reader = "weightmill.sources.checkpoints.safetensors:read_header"
    outcome = fuzz(reader, path, runs=3000, mutate="fuzzing:damage_safetensors")
    assert outcome["parsed"] and outcome["refused"]


def test_fuzzed_indexes(tmp_path):
    shards = ["one.safetensors", "two.safetensors"]
    index = save_shards(STATE, tmp_path, shards) / "model.safetensors.index.json"
    assert opened(index).tensors.keys() == STATE.keys()
    outcome = fuzz(
        "checkpoint_forms:opened", index, runs=1500, beside=[tmp_path / s for s in shards]
    )
    assert outcome["parsed"] and outcome["refused"]


def test_the_fuzzer_catches_a_reader_that_raises_anything_else(path):
    with pytest.raises(AssertionError, match="SafetensorError"):
        fuzz("safetensors.numpy:load_file", path, runs=50)
