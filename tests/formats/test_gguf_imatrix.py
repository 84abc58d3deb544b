"""Importance matrices: reading them and computing them."""

import json
import shutil

import gguf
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
from support import build, require, settings_for

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.write import describe
from weightmill.formats.inputs import Sources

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
    assert f"no entry for {UP}, " in said
    assert "reached some experts of blk.1.ffn_gate_exps.weight" in said
    pieces_of(source, dtype="q8", imatrix=matrix)
    assert "no effect on dtype=q8" in capsys.readouterr().err
    with pytest.raises(WeightmillError, match=f"q2_k_s needs an entry .* for {UP}"):
        pieces_of(source, dtype="q2_k_s", imatrix=matrix)


@pytest.mark.parametrize("dtype", ["q2_k_s", "iq2_m", "iq3_xs"])
def test_a_type_that_needs_a_matrix_says_so(source, dtype):
    with pytest.raises(WeightmillError, match=f"dtype={dtype} needs an importance matrix"):
        pieces_of(source, dtype=dtype)


@pytest.mark.parametrize("write", [write_matrix, write_dat])
def test_zeros_are_taken_as_absent(tmp_path, source, entries, write, capsys):
    def built(dtype="q4_k_m"):
        return data_of(write_gguf(source, dtype=dtype, imatrix=write(tmp_path / "matrix", entries)))

    experts = "blk.1.ffn_up_exps.weight"
    entries[UP][0][:] = entries[experts][0][2] = 0
    with_zeros = built()
    assert f"no entry for {UP}, or one of zeros" in capsys.readouterr().err
    assert with_zeros[UP] == data_of(write_gguf(source, dtype="q4_k_m"))[UP]
    stack = tensors_of(tmp_path / "model.gguf")[experts]
    values = gguf.dequantize(np.frombuffer(with_zeros[experts], np.uint8), stack.tensor_type)
    true = tensors_of(source)[experts].data.astype(np.float32)
    assert np.linalg.norm(values.reshape(true.shape)[2] - true[2]) < 0.15 * np.linalg.norm(true[2])
    with pytest.raises(WeightmillError, match=f"iq2_m needs an entry .* for {UP}"):
        built("iq2_m")
    for sums, counts in entries.values():
        sums[:], counts[:] = 0, 1
    with pytest.raises(WeightmillError, match="holds only zeros"):
        built()


@pytest.mark.parametrize("dtype", ["iq1_s", "iq2_m", "iq3_xxs", "q2_k_s"])
def test_what_no_matrix_reaches_takes_a_type_that_needs_none(tmp_path, dtype, capsys):
    shapes = low(shapes_of([dense(), dense(), dense() | {"nextn.eh_proj": (2, 512)}]), 2)
    shapes["cls.weight"] = (2, 256)
    fields = {"nextn_predict_layers": 1, "attention__shared_kv_layers": 1}
    source = write_model(tmp_path / "source.gguf", shapes, **fields)
    beyond = [name for name in shapes if name.startswith(("blk.2", "blk.1.attn_k", "cls"))]
    entries = {name: entry for name, entry in entries_for(shapes).items() if name not in beyond}
    path = write_gguf(source, dtype=dtype, imatrix=write_matrix(tmp_path / "matrix", entries))
    types = {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}
    assert {types[name] for name in beyond} <= {"F32", "Q4_K", "IQ3_S"}
    assert types["blk.2.ffn_up.weight"] == "Q4_K" != types["blk.1.ffn_up.weight"]
    assert not capsys.readouterr().err


def test_a_sources_own_record_of_a_matrix_is_not_carried(tmp_path):
    def record(writer):
        writer.add_string("quantize.imatrix.file", "/clients/acme/imatrix.dat")

    source = write_model(tmp_path / "source.gguf", SHAPES, extra=record, expert_count=3)
    assert b"acme" not in write_gguf(source, dtype="q4_k_m").read_bytes()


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
        computed = build(
            folder, "imatrix.gguf", source=checkpoint, calibration=folder / "notes.txt"
        )
        results.append(computed.read_bytes())
    assert results[0] == results[1]
    assert tmp_path.name.encode() not in results[0]
    assert fields_of(computed)["imatrix.datasets"] == ["notes.txt"]
    matrix = shutil.copy(computed, model.with_name("imatrix.gguf"))
    theirs = llama_quantize(model, "q4_k_m", "--imatrix", matrix.name).read_bytes()
    assert write_gguf(checkpoint, dtype="q4_k_m", imatrix=matrix).read_bytes() == theirs


def test_jsonl_gives_the_matrix_of_its_text(checkpoint, tmp_path):
    (tmp_path / "plain").write_text((TEXT + "\n\n") * 4)
    (tmp_path / "lines").write_text((json.dumps({"text": TEXT}) + "\n") * 4)
    plain, lines = (
        data_of(build(tmp_path, "imatrix.gguf", source=checkpoint, calibration=tmp_path / name))
        for name in ("plain", "lines")
    )
    assert plain == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"A few words.", r"too short: it has \d+ tokens"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_text_that_cannot_calibrate_is_refused(checkpoint, tmp_path, data, message):
    (tmp_path / "notes.txt").write_bytes(data)
    with pytest.raises(WeightmillError, match=message):
        build(tmp_path, "imatrix.gguf", source=checkpoint, calibration=tmp_path / "notes.txt")
