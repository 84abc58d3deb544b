"""The GGUF file as the gguf package reads it, what is refused, and our own reader."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from fuzzing import fuzz
from gguf_files import fields_of, pieces_of, recipes_of, tensors_of, write_gguf, write_pieces
from models import FAMILIES, NATIVE, tiny_model
from safetensors.numpy import load_file, save_file
from support import VECTORS, build, settings_for
from tokenizer_files import edit_json

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf import read as gguf_reader
from weightmill.formats.gguf.write import exact_layout
from weightmill.formats.inputs import Sources
from weightmill.layout import Export
from weightmill.sources.tokenizers.spelling import token_bytes

TYPE = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny_model("mixtral", tmp_path_factory.mktemp("mixtral") / "source")


def edit_weights(source, change):
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, source / "model.safetensors")


@pytest.mark.parametrize(
    ("dtype", "usual", "output"),
    [
        ("f16", TYPE.F16, TYPE.F16),
        ("bf16", TYPE.BF16, TYPE.BF16),
        ("q8", TYPE.Q8_0, TYPE.Q8_0),
        ("q4_0", TYPE.Q4_0, TYPE.Q8_0),
    ],
)
def test_types_and_bytes_are_those_of_the_gguf_package(mixtral, dtype, usual, output):
    exact = tensors_of(write_gguf(mixtral, "f32.gguf"))
    tensors = tensors_of(write_gguf(mixtral, f"{dtype}.gguf", dtype=dtype))
    assert list(tensors) == list(exact)
    for name, tensor in tensors.items():
        stays = "norm" in name or "gate_inp" in name
        kind = TYPE.F32 if stays else output if name == "output.weight" else usual
        assert tensor.tensor_type == kind, name
        assert tensor.data.tobytes() == gguf.quantize(exact[name].data, kind).tobytes(), name


@pytest.mark.parametrize("dtype", ["q8", "q4_0"])
def test_rows_that_do_not_divide_into_blocks_are_f16(tmp_path, dtype):
    source = tiny_model("llama", tmp_path / "source", intermediate_size=50)
    tensors = tensors_of(write_gguf(source, dtype=dtype))
    assert tensors["blk.0.ffn_down.weight"].tensor_type == TYPE.F16
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name.lower().startswith(dtype)


def test_the_exact_file_keeps_each_tensors_own_type(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    head = "lm_head.weight"
    edit_weights(source, lambda tensors: tensors.update({head: tensors[head].astype(np.float16)}))
    settings = settings_for(tmp_path, source=source)
    tensors = tensors_of(
        write_pieces(tmp_path / "exact", exact_layout(Sources(settings), settings))
    )
    narrow = {name: t.tensor_type for name, t in tensors.items() if t.tensor_type != TYPE.F32}
    assert narrow == {"output.weight": TYPE.F16}


def test_the_engine_gives_the_same_bytes_from_any_folder_and_from_a_pap(mixtral, tmp_path):
    expected = write_gguf(mixtral, "direct.gguf", dtype="q8").read_bytes()
    moved = shutil.copytree(mixtral, tmp_path / "Some-Model-7B-Instruct")
    assert build(tmp_path / "a", "model.gguf", source=moved, dtype="q8").read_bytes() == expected
    pap = build(tmp_path / "b", "model.pap", source=moved, dtype="f32")
    assert build(tmp_path / "c", "model.gguf", source=pap, dtype="q8").read_bytes() == expected


def test_an_edited_template_changes_only_the_tokenizers_part(mixtral, tmp_path):
    source = shutil.copytree(mixtral, tmp_path / "source")
    before = recipes_of(pieces_of(source))
    edit_json(source / "tokenizer_config.json", lambda config: config.update(chat_template="new"))
    assert recipes_of(pieces_of(source)) == before
    exports = [p for p in pieces_of(source) if isinstance(p, Export)]
    assert [b"chat_template" in export.data for export in exports] == [True]
    assert fields_of(write_gguf(source))["tokenizer.chat_template"] == "new"


def test_nan_names_its_own_expert(mixtral, tmp_path):
    source = shutil.copytree(mixtral, tmp_path / "source")
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    edit_weights(source, lambda tensors: tensors[name].put(5, np.nan))
    with pytest.raises(WeightmillError, match=name):
        write_gguf(source, dtype="q8")


def test_a_tied_model_whose_head_differs_keeps_both(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert "output.weight" in tensors_of(write_gguf(source))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        (NATIVE, {}, "no graph for the Parlz"),
        ("llama", {"hidden_act": "relu"}, "activation relu"),
        ("gpt2", {"activation_function": "gelu"}, "activation gelu"),
        ("gpt2", {"scale_attn_weights": False}, "attention scale of 1"),
        ("mistral", {"sliding_window": 16}, "sliding window.*context_length=16"),
        ("qwen2", {"head_dim": 32}, "head_dim 32"),
        ("qwen2", {"rope_scaling": LLAMA3}, "llama3"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob=true"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=false"),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}, "dense.*; nor norm_topk"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, family, config, named):
    with pytest.raises(WrongTarget, match=named):
        write_gguf(tiny_model(family, tmp_path / "source", **config))


def test_a_long_sliding_window_becomes_the_context(tmp_path, capsys):
    config = {"sliding_window": 4096, "max_position_embeddings": 32768}
    path = write_gguf(tiny_model("mistral", tmp_path / "source", **config))
    assert fields_of(path)["llama.context_length"] == 4096
    assert "sliding window" in capsys.readouterr().err


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != NATIVE])
def test_reading_gives_the_canonical_model_back(tmp_path, family):
    config = {"attention_bias": True} if family == "llama" else {}
    source = tiny_model(family, tmp_path / "source", **config)
    model = Sources(settings_for(tmp_path, source=source)).decoder()
    path = write_gguf(source)
    contents = gguf_reader.read(path)
    assert contents.weights.keys() == model.tensors.keys()
    for name, weight in contents.weights.items():
        assert np.array_equal(weight.values.load(), model.tensors[name].load()), name
    assert contents.tokens == token_bytes(model.vocabulary)
    assert [(entry.name, entry.shape, entry.nbytes) for entry in contents.entries] == [
        (name, tensor.data.shape, tensor.n_bytes) for name, tensor in tensors_of(path).items()
    ]


def foreign_file(path):
    """A file from the gguf package's own writer, with random blocks of several types."""
    writer = gguf.GGUFWriter(path, "mamba")
    writer.add_custom_alignment(64)
    writer.add_float32("odd", float("nan"))
    writer.add_array("few", [1, 2])
    writer.add_token_list([f"t{number}" for number in range(20)])
    generator = np.random.default_rng(0)
    for kind in (TYPE.Q4_K, TYPE.Q6_K, TYPE.Q5_1, TYPE.IQ4_NL, TYPE.Q8_K):
        shape = gguf.quant_shape_to_byte_shape((3, 256), kind)
        writer.add_tensor(kind.name, generator.integers(0, 60, shape, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_file_of_another_writer_and_architecture(tmp_path):
    path = foreign_file(tmp_path / "foreign.gguf")
    contents = gguf_reader.read(path)
    metadata = json.loads(json.dumps(contents.metadata, allow_nan=False))
    assert (metadata["few"], metadata["tokenizer.ggml.tokens"]) == ([1, 2], "[20 values]")
    for name, tensor in tensors_of(path).items():
        values = contents.weights[name].values
        if name == "Q8_K":
            with pytest.raises(WeightmillError, match="cannot decode"):
                values.load()
        else:
            expected = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert np.array_equal(values.read(range(1, 3), range(7, 99)), expected[1:, 7:99])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: b"PAP1" + data[4:], "does not start with GGUF"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "limit"),
        (lambda data: data[:24] + struct.pack("<Q", 1 << 60) + data[32:], "limit"),
        (lambda data: data[:-100], "truncated inside 'output.weight'"),
        (lambda data: data.replace(b"blk.1.attn_k", b"blk.0.attn_k"), "same name"),
        (lambda data: data.replace(b"head_count_kv\4\0\0\0\2", b"head_count_kv\4\0\0\0\7"), "fit"),
    ],
)
def test_damage_is_named(mixtral, tmp_path, damage, message):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(damage(write_gguf(mixtral).read_bytes()))
    with pytest.raises(WeightmillError, match=rf"damaged\.gguf.*{message}"):
        gguf_reader.read(path)


def test_fuzzed_headers_parse_or_get_our_error(mixtral, tmp_path):
    vector = shutil.copytree(VECTORS / "llama-gqa" / "source", tmp_path / "source")
    samples = write_gguf(mixtral, dtype="q4_0"), write_gguf(vector), foreign_file(tmp_path / "f")
    for sample in samples:
        span = int(gguf.GGUFReader(sample).data_offset)
        outcomes = fuzz("weightmill.formats.gguf.read:read", sample, runs=700, span=span)
        assert outcomes["parsed"] and outcomes["refused"]
