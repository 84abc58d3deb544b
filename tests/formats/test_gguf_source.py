"""A GGUF file as the source of model.gguf."""

import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf_files import fields_of, pieces_of, recipes_of, tensors_of, write_gguf
from gguf_sources import dense, llama_quantize, low, shapes_of, sparse, write_model
from support import build, require, settings_for

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf.header import read_header
from weightmill.formats.gguf.write import describe
from weightmill.formats.inputs import Sources

SHAPES = low(shapes_of([dense() | {"ssm_conv1d": (3, 32)}] * 2))
NOT_UTF8 = b"caf\xe9 \xff"


def odd_fields(writer):
    writer.add_name("Own name")
    writer.add_key_value("odd.bytes", NOT_UTF8, gguf.GGUFValueType.STRING)
    writer.add_token_list([NOT_UTF8, b"a", b"b"])
    writer.add_int8("odd.small", -3)
    writer.add_float64("odd.double", 0.1)
    writer.add_key_value("odd.shorts", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT16)
    writer.add_bool("tokenizer.ggml.add_bos_token", False)
    writer.add_file_type(1)


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source.gguf", SHAPES, extra=odd_fields)


def split(source, tensors=7):
    line = ["--split-max-tensors", str(tensors), source, source.with_name("part")]
    subprocess.run([require("llama-gguf-split"), *line], check=True, capture_output=True)
    return sorted(source.parent.glob("part-*"))


def contents(path):
    return {n: (t.tensor_type, t.data.tobytes()) for n, t in tensors_of(path).items()}


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0"])
def test_each_kind_of_source_gives_what_llama_quantize_does(tmp_path, kind):
    source = write_model(tmp_path / "source.gguf", SHAPES, kind=kind, extra=odd_fields)
    theirs = llama_quantize(source, "q4_k_m").read_bytes()
    assert write_gguf(source, dtype="q4_k_m").read_bytes() == theirs
    for dtype in ("f32", "f16", "bf16", "q8"):
        assert contents(write_gguf(source, dtype=dtype)) == contents(llama_quantize(source, dtype))


def test_fields_keep_their_order_their_types_and_their_bytes(source):
    def fields(path):
        read = gguf.GGUFReader(path).fields.items()
        return [(k, b"".join(map(bytes, f.parts))) for k, f in read if not k.startswith("GGUF.")]

    *carried, added = fields(write_gguf(source, dtype="f16"))
    assert carried == fields(source)
    assert added[0] == "general.quantization_version"


def test_the_alignment_is_kept(tmp_path, source):
    aligned = write_model(tmp_path / "a.gguf", SHAPES, extra=lambda w: w.add_custom_alignment(512))
    path = write_gguf(aligned, "ours.gguf", dtype="q5_k_m")
    assert fields_of(path)["general.alignment"] == 512
    assert all(tensor.data_offset % 512 == 0 for tensor in tensors_of(path).values())
    assert contents(path) == contents(write_gguf(source, dtype="q5_k_m"))


def test_a_split_source_is_one_model_from_any_of_its_pieces(tmp_path, source):
    pieces, expected = split(source), write_gguf(source, dtype="q4_k_m").read_bytes()
    assert len(pieces) == 3
    for piece in pieces:
        assert write_gguf(piece, dtype="q4_k_m").read_bytes() == expected
    settings = settings_for(tmp_path, source=pieces[0])
    describe(sources := Sources(settings), settings)
    assert list(sources.opened["source"].watched) == pieces
    assert list(sources.opened["source"].shards) == [piece.name for piece in pieces]


def test_pieces_that_do_not_make_a_model_are_refused(tmp_path, source):
    first, second, third = split(source)
    with pytest.raises(WeightmillError, match="not the piece of a split model that its name says"):
        write_gguf(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(second, third)
    with pytest.raises(WeightmillError, match="do not hold one model's tensors"):
        write_gguf(first)
    third.unlink()
    with pytest.raises(WeightmillError, match=r"00003-of-00003\.gguf is missing"):
        write_gguf(first)


def test_the_workflow_builds_it_under_any_name_and_refuses_other_targets(tmp_path, source):
    blob = shutil.copy(source, tmp_path / "sha256-0123")
    expected = write_gguf(source, dtype="q4_k_m").read_bytes()
    assert build(tmp_path, "model.gguf", source=blob, dtype="q4_k_m").read_bytes() == expected
    with pytest.raises(WrongTarget, match=r"(?s)is a GGUF file.*can give: model\.gguf\."):
        build(tmp_path, "model.pap", source=source)


def test_another_name_changes_no_recipe(source):
    assert name_of(write_gguf(source)) == "Own name"
    assert name_of(write_gguf(source, model_name="Acme 1B")) == "Acme 1B"
    assert recipes_of(pieces_of(source, model_name="Acme")) == recipes_of(pieces_of(source))


def test_a_name_does_not_change_how_llama_cpp_tokenises(tmp_path, source):
    write_model(source, SHAPES, extra=lambda w: w.add_token_list([*"abc"]))
    assert name_of(write_gguf(source, model_name="Delphi3")) == "Delphi 3"
    write_model(source, SHAPES, extra=lambda w: (w.add_name("Phi3"), w.add_token_list([*"abc"])))
    assert name_of(write_gguf(source, model_name="Acme")) == "Acme (Phi-3)"


def name_of(path):
    return read_header(path).fields["general.name"]


def test_the_experts_of_gpt_oss_pass_through(tmp_path):
    shapes = low(shapes_of([sparse(3)]))
    fields = {"kind": lambda name: "mxfp4" if "_exps" in name else "bf16", "expert_count": 3}
    source = write_model(tmp_path / "source.gguf", shapes, "gpt-oss", **fields)
    before = contents(source)
    for dtype in ("f32", "q8", "q4_k_m", "iq3_m"):
        after = contents(write_gguf(source, dtype=dtype, tensor_types="ffn_down|attn_q=q6_k"))
        assert [after[name] == before[name] for name in shapes if "_exps" in name] == [True] * 3
    with pytest.raises(WeightmillError, match=r"below 8 bits: blk\.0\.ffn_gate_exps.* is mxfp4"):
        write_gguf(write_model(source, shapes, "qwen3moe", **fields))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"architecture": "from-the-future"}, r"architecture of .* is from-the-future"),
        ({"architecture": "clip"}, "is a GGUF projector"),
        ({"extra": lambda writer: writer.add_type("adapter")}, "is a GGUF adapter"),
        ({"kind": "q5_1"}, r"below 8 bits: token_embd\.weight is q5_1"),
        ({"block_count": 1.5}, r"does not give llama\.block_count"),
        ({"block_count": 3}, r"block_count is 3, and it has no tensor of blk\.2"),
        ({"block_count": 1}, r"block_count is 1, and it has tensors of blk\.1"),
        ({"embedding_length": 512}, r"embedding_length is 512, .* \[3, 256\] of token_embd"),
        ({"feed_forward_length": [256, 128]}, r"feed_forward_length is 128, .* blk\.1\.ffn_down"),
        ({"attention__head_count_kv": 2}, r"head_count_kv is 2, .* blk\.0\.attn_k"),
        ({"attention__head_count": 8}, "does not fit the shape"),
        ({"attention__key_length": 32, "attention__value_length": 32}, "head_count is 4"),
        ({"extra": lambda writer: writer.add_token_list(["a"])}, "it has 1 tokens"),
    ],
)
def test_a_source_that_we_cannot_quantise_is_refused(tmp_path, model, message):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense()] * 2)), **model)
    with pytest.raises(WeightmillError, match=message):
        write_gguf(source, dtype="q4_k_m")


def test_settings_that_need_a_checkpoint_are_refused(tmp_path, source):
    with pytest.raises(WeightmillError, match="An adapter names the modules of a checkpoint"):
        write_gguf(source, adapter=tmp_path)
    with pytest.raises(WeightmillError, match="context_length cannot apply"):
        write_gguf(source, context_length=64)


@pytest.mark.parametrize("dtype", ["f16", "q8", "q4_k_m"])
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_nan_names_its_tensor(tmp_path, kind, dtype):
    source = write_model(tmp_path / "source.gguf", SHAPES, kind=kind)
    offset = tensors_of(source)["blk.1.attn_q.weight"].data_offset
    with open(source, "r+b") as file:
        file.seek(offset + 34)
        file.write(struct.pack("<e", np.nan))
    with pytest.raises(WeightmillError, match=r"blk\.1\.attn_q\.weight holds NaN"):
        write_gguf(source, dtype=dtype)


def test_the_number_of_experts_must_be_that_of_the_stacks(tmp_path):
    with pytest.raises(WeightmillError, match=r"expert_count is 4, .* blk\.0\.ffn_down_exps"):
        pieces_of(
            write_model(tmp_path / "source.gguf", low(shapes_of([sparse(3)])), expert_count=4)
        )
