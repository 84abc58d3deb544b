"""Importance matrices: reading them, computing them, and the types left to llama-quantize."""

import os
import shutil

import numpy as np
import pytest
from gguf_files import fields_of, pieces_of, recipes_of, tensors_of, write_gguf
from gguf_sources import (
    dense,
    entries_for,
    llama_quantize,
    low,
    shapes_of,
    sparse,
    write_dat,
    write_matrix,
    write_model,
)
from models import TEXT, tiny_model
from support import require, settings_for

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.write import describe
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import by_llama_quantize
from weightmill.runtime.llama_quantize import compute_imatrix, quantize

SHAPES = low(shapes_of([dense(), sparse(3)]), 2)
UP = "blk.0.ffn_up.weight"
ONE = np.ones((1, 1), np.float32)


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source.gguf", SHAPES, expert_count=3)


@pytest.fixture
def entries():
    return entries_for(SHAPES)


def data_of(path):
    return {name: tensor.data.tobytes() for name, tensor in tensors_of(path).items()}


@pytest.mark.parametrize("dataset", [b"notes.txt", b""])
def test_the_old_format_gives_the_file_of_llama_quantize(tmp_path, source, entries, dataset):
    matrix = write_dat(tmp_path / "imatrix.gguf", entries, dataset)  # The name decides nothing.
    theirs = llama_quantize(source, "q4_k_m", "--imatrix", matrix.name).read_bytes()
    assert write_gguf(source, dtype="q4_k_m", imatrix=matrix).read_bytes() == theirs


def test_q4_0_takes_the_matrix_and_keeps_its_mix(tmp_path, source, entries):
    matrix = write_matrix(tmp_path / "imatrix.gguf", entries)
    theirs = llama_quantize(source, "q4_0", "--imatrix", matrix, "--output-tensor-type", "q8_0")
    ours = data_of(write_gguf(source, dtype="q4_0", imatrix=matrix))
    assert ours == data_of(theirs) != data_of(write_gguf(source, dtype="q4_0"))


def test_a_recipe_holds_only_its_own_entry_and_type(tmp_path, source, entries):
    def changed(before, after):
        return {a[0] for a, b in zip(recipes_of(before), after, strict=True) if a != b}

    matrix = write_matrix(tmp_path / "imatrix.gguf", entries)
    settings = {"dtype": "q4_k_m", "imatrix": matrix}
    before = recipes_of(pieces_of(source, **settings))
    assert changed(pieces_of(source, **settings, tensor_types=f"{UP}=q8_0"), before) == {UP}
    entries[UP][0][0, 5] *= 2
    write_matrix(matrix, entries)
    assert changed(pieces_of(source, **settings), before) == {UP}


def test_the_matrix_is_an_input_whose_path_is_in_no_output(tmp_path, source, entries):
    matrix = write_matrix(tmp_path / "mine.gguf", entries, str(tmp_path / "notes.txt"))
    path = write_gguf(source, dtype="q4_k_m", imatrix=matrix)
    assert tmp_path.name.encode() not in path.read_bytes()
    assert fields_of(path)["quantize.imatrix.dataset"] == "notes.txt"
    settings = settings_for(tmp_path, source=source, dtype="q4_k_m", imatrix=matrix)
    describe(sources := Sources(settings), settings)
    assert sources.opened["imatrix"].watched == (matrix,)


@pytest.mark.parametrize("write", [write_matrix, write_dat])
@pytest.mark.parametrize("dtype", ["q4_k_m", "iq3_m"])
@pytest.mark.parametrize(
    ("name", "sums", "message"),
    [
        (UP, np.ones((1, 512)), f"another model: its entry for {UP} has 512 values, not 256"),
        ("blk.7.ffn_up.weight", np.ones((1, 256)), r"another model: .* for blk\.7\.ffn_up\.weight"),
        (UP, np.full((1, 256), np.nan), f"NaN.* for {UP}"),
        (UP, np.full((1, 256), np.inf), f"NaN.* for {UP}"),
        (UP, np.full((1, 256), -1), f"negative value for {UP}"),
    ],
)
def test_a_wrong_matrix_is_refused_by_name(tmp_path, source, write, dtype, name, sums, message):
    entries = entries_for(SHAPES) | {name: (sums.astype(np.float32), ONE)}
    with pytest.raises(WeightmillError, match=message):
        pieces_of(source, dtype=dtype, imatrix=write(tmp_path / "matrix", entries))


def test_what_is_no_matrix_is_refused(tmp_path, source, entries):
    whole = write_dat(tmp_path / "whole.dat", entries).read_bytes()
    for data in (b"", b"Some calibration text. " * 9, whole[:-900], source.read_bytes()):
        (tmp_path / "matrix").write_bytes(data)
        with pytest.raises(WeightmillError, match="is not an importance matrix"):
            pieces_of(source, dtype="q4_k_m", imatrix=tmp_path / "matrix")


def test_gaps_are_reported(tmp_path, source, entries, capsys):
    del entries[UP]
    matrix = write_matrix(tmp_path / "imatrix.gguf", entries)
    theirs = llama_quantize(source, "q4_k_m", "--imatrix", matrix.name).read_bytes()
    assert write_gguf(source, dtype="q4_k_m", imatrix=matrix).read_bytes() == theirs
    said = capsys.readouterr().err
    assert f"no entry for {UP}. " in said
    assert "reached some experts of blk.1.ffn_gate_exps.weight" in said
    pieces_of(source, dtype="q8", imatrix=matrix)
    assert "no effect on dtype=q8" in capsys.readouterr().err
    with pytest.raises(WeightmillError, match=f"q2_k_s needs an entry .* for {UP}"):
        pieces_of(source, dtype="q2_k_s", imatrix=matrix)


@pytest.mark.parametrize("dtype", ["q2_k_s", "iq2_m", "iq3_xs"])
def test_a_type_that_needs_a_matrix_says_so(source, dtype):
    with pytest.raises(WeightmillError, match=f"dtype={dtype} needs an importance matrix"):
        pieces_of(source, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "pattern", "write"),
    [("tq1_0", "attn_v=q4_k", write_matrix), ("q4_k_m", "ffn_up=iq3_s", write_dat)],
)
def test_other_types_get_the_matrix_and_the_patterns(tmp_path, entries, dtype, pattern, write):
    assert by_llama_quantize(dtype, pattern)
    source = write_model(tmp_path / "source.gguf", SHAPES, kind="q8_0", expert_count=3)
    dataset = str(tmp_path / "notes.txt")
    matrix = write(tmp_path / "mine", entries, dataset.encode() if write is write_dat else dataset)
    settings = {"dtype": dtype, "imatrix": matrix, "tensor_types": pattern}
    theirs = llama_quantize(source, dtype, "--imatrix", matrix, "--tensor-type", pattern)
    exact, ours = write_gguf(source, **settings), tmp_path / "out" / "ours.gguf"
    ours.parent.mkdir()
    quantize(exact, ours, settings_for(tmp_path, source=source, **settings), 1)
    assert data_of(ours) == data_of(theirs)
    assert tmp_path.name.encode() not in ours.read_bytes()
    assert os.listdir(ours.parent) == [ours.name]


def test_llama_quantize_keeps_packed_experts_and_its_failure_is_shown(tmp_path):
    require("llama-quantize")
    fields = {"kind": lambda name: "mxfp4" if "_exps" in name else "f16", "expert_count": 3}
    exact, ours = write_model(tmp_path / "exact.gguf", SHAPES, **fields), tmp_path / "ours.gguf"
    with pytest.raises(WeightmillError, match=r"(?s)could not make iq2_xs.*requires an imatrix"):
        quantize(exact, ours, settings_for(tmp_path, dtype="iq2_xs"), 1)
    assert os.listdir(tmp_path) == [exact.name]
    quantize(exact, ours, settings_for(tmp_path, dtype="tq2_0"), 1)
    before, after = data_of(exact), data_of(ours)
    assert [before[name] == after[name] for name in SHAPES if "_exps" in name] == [True] * 3
    assert before[UP] != after[UP]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    require("llama-imatrix")
    return tiny_model("mixtral", tmp_path_factory.mktemp("measured") / "source")


def test_a_computed_matrix_holds_no_path_and_gives_the_file_of_llama_quantize(checkpoint, tmp_path):
    model, results = write_gguf(checkpoint), []
    text = (TEXT + "\n") * 4
    for name, data in (("plain", text), ("from windows", "\ufeff" + text.replace("\n", "\r\n"))):
        (folder := tmp_path / name).mkdir()
        (folder / "notes.txt").write_bytes(data.encode())
        compute_imatrix(model, folder / "notes.txt", folder / "imatrix.gguf", 1)
        results.append((folder / "imatrix.gguf").read_bytes())
    assert results[0] == results[1]
    assert tmp_path.name.encode() not in results[0]
    matrix = shutil.copy(folder / "imatrix.gguf", model.with_name("imatrix.gguf"))
    theirs = llama_quantize(model, "q4_k_m", "--imatrix", matrix.name).read_bytes()
    assert write_gguf(checkpoint, dtype="q4_k_m", imatrix=matrix).read_bytes() == theirs


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "too short"),
        (b"A few words.", r"too short: it has \d+ tokens"),
        ("café".encode("latin-1"), "not UTF-8 text, at byte 3"),
        ("text".encode("utf-16-le"), "not UTF-8 text, at byte 1"),
    ],
)
def test_a_text_that_cannot_calibrate_is_refused(checkpoint, tmp_path, data, message):
    (tmp_path / "notes.txt").write_bytes(data)
    with pytest.raises(WeightmillError, match=message):
        compute_imatrix(write_gguf(checkpoint), tmp_path / "notes.txt", tmp_path / "matrix", 1)
