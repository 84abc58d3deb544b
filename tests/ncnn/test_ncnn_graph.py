"""The graph and its weights, against the original exporter's bytes and transformers' logits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from models import CONFIGS, NATIVE, reference_logits, tiny_model
from safetensors.numpy import load_file, save_file
from support import VECTORS, build, expected_sha256, settings_for, sha256, snakemake, weightmill

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.inputs import Sources
from weightmill.formats.ncnn import graph as ncnn_graph
from weightmill.formats.ncnn import read as ncnn_reader
from weightmill.formats.ncnn import tokenizer as ncnn_tokenizer
from weightmill.formats.ncnn import weights as ncnn_weights
from weightmill.formats.ncnn.param import parse
from weightmill.layout import Export, nbytes
from weightmill.runtime.ncnn import GraphRunner
from weightmill.tensors.recipes.ncnn import RotaryTable
from weightmill.tensors.recipes.tensor import Tensor

FILES = ("model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin")
MHA, GQA = VECTORS / "llama-mha" / "source", VECTORS / "llama-gqa" / "source"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(0).integers(0, 320, 48).tolist()


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


SHORT = {"original_max_position_embeddings": 32, "factor": 8.0}
MODELS = {
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear": ("llama", rope("linear", factor=4.0)),
    "yarn": ("llama", rope("yarn", **SHORT)),
    "one layer": ("llama", {"num_hidden_layers": 1}),
    "one shared head": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "every bias": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "narrow heads": ("llama", {"head_dim": 6}),
    "gated gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "window as long as the context": ("mistral", {"sliding_window": 256}),
    "qwen2": ("qwen2", rope("default", rope_theta=1e6)),
    "qwen3": ("qwen3", {}),
    "as many heads as values in one": ("qwen3", {"head_dim": 4}),
    "granite": ("granite", {}),
    "gpt2": ("gpt2", {}),
    "dense native": (NATIVE, {"moe_mask": [0, 0]}),
}


def graph(folder, source, **settings):
    build(folder, "model.ncnn.bin", source=source, **settings)
    return build(folder, "model.ncnn.param", source=source, **settings)


def sources(folder, source, **settings):
    return Sources(settings_for(folder, source=source, **settings))


@pytest.mark.parametrize("name", FILES)
def test_bytes_equal_the_original_exporters(tmp_path, name):
    assert sha256(build(tmp_path, name, source=MHA)) == expected_sha256(f"llama-mha/{name}")


@pytest.mark.parametrize("source", [MHA, GQA], ids=["mha", "gqa"])
def test_vectors_match_transformers(tmp_path, source):
    ids = json.loads((source.parent / "prompt.json").read_bytes())["ids"]
    expected = np.load(source.parent / "logits.npy")
    runner = GraphRunner(graph(tmp_path, source))
    assert len(ids) >= 24
    assert np.abs(runner.feed(ids) - expected).max() < 1e-3

    runner.reset()
    in_two_calls = np.concatenate([runner.feed(ids[:5]), runner.feed(ids[5:])])
    assert np.abs(in_two_calls - expected).max() < 1e-3


@pytest.mark.parametrize("case", MODELS)
def test_small_models_match_transformers_and_read_back(tmp_path, case):
    family, config = MODELS[case]
    source = tiny_model(family, tmp_path / "source", **config)
    path = graph(tmp_path, source)
    assert np.abs(GraphRunner(path).feed(IDS) - reference_logits(source, IDS)).max() < 1e-3

    tensors = sources(tmp_path, source).decoder().tensors
    expected = {"lm_head": tensors["wte"], **tensors}
    weights = ncnn_reader.read(path).weights
    assert weights.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(weights[name].values.load(), tensor.load(), name)


@pytest.mark.hub
def test_smollm2_matches_transformers(tmp_path):
    from tokenizers import Tokenizer

    path = graph(tmp_path, SMOLLM2)
    folder = sources(tmp_path, SMOLLM2).source.folder
    text = (
        "The capital of France is Paris, and the capital of Italy is Rome. In 1889 a tower of "
        "iron was built beside the river, and it still stands."
    )
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert len(ids) >= 24
    assert np.abs(GraphRunner(path).feed(ids) - reference_logits(folder, ids)).max() < 1e-3


def test_run_prints_transformers_greedy_continuation(tmp_path):
    from sentencepiece import SentencePieceProcessor

    path = graph(tmp_path, GQA)
    build(tmp_path, "model_tokenizer.bin", source=GQA)
    pieces = SentencePieceProcessor(str(GQA / "tokenizer.model"))
    ids = [1, *pieces.encode("the model")]
    for _ in range(4):
        ids.append(int(reference_logits(GQA, ids)[-1].argmax()))
    printed = weightmill(tmp_path, "run", path, "--prompt", "the model", "-n", 4).text
    assert pieces.decode(ids) in printed


def test_a_pap_file_gives_the_bytes_of_its_checkpoint(tmp_path):
    pap = build(tmp_path / "pap", "model.pap", source=MHA, dtype="f32")
    for name in FILES:
        assert sha256(build(tmp_path, name, source=pap)) == expected_sha256(f"llama-mha/{name}")


def test_dtype_does_not_concern_the_weights(tmp_path):
    path = build(tmp_path, "model.ncnn.bin", source=MHA, dtype="q8")
    assert sha256(path) == expected_sha256("llama-mha/model.ncnn.bin")


@pytest.mark.parametrize("module", [ncnn_graph, ncnn_tokenizer])
def test_graph_and_tokenizer_hold_no_tensor(tmp_path, module):
    given = sources(tmp_path, GQA)
    assert [type(piece) for piece in module.describe(given, given.settings)] == [Export]


@pytest.mark.slow
def test_a_weight_edit_rebuilds_neither_graph_nor_tokenizer(tmp_path):
    source = shutil.copytree(MHA, tmp_path / "source", copy_function=shutil.copyfile)
    targets = [f"output/{name}" for name in FILES]
    first = snakemake(tmp_path, *targets, source=source)
    assert first.jobs["emit_graph"] == first.jobs["export_tokenizer"] == 1
    before = [sha256(tmp_path / target) for target in targets]

    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] += 1
    save_file(tensors, source / "model.safetensors")
    second = snakemake(tmp_path, *targets, source=source)
    assert second.jobs["emit_graph"] == second.jobs["export_tokenizer"] == 0
    assert second.jobs["serialize_weights"] == 1
    same = [sha256(tmp_path / target) == old for target, old in zip(targets, before, strict=True)]
    assert same == [True, False, True]


@pytest.mark.parametrize("target", FILES[:2])
@pytest.mark.parametrize(
    ("family", "config", "feature"),
    [
        ("mixtral", {}, "mixture of experts"),
        ("llama", {"hidden_act": "gelu"}, "gelu activation"),
        ("mistral", {"sliding_window": 16}, "sliding-window.*context_length=16"),
        (NATIVE, {"moe_mask": [0, 0], "d_model": 60}, r"odd head size \(15\)"),
    ],
)
def test_what_the_ops_cannot_express_is_named(tmp_path, target, family, config, feature):
    source = tiny_model(family, tmp_path / "source", **config)
    with pytest.raises(WeightmillError, match=feature):
        build(tmp_path, target, source=source)
    with pytest.raises(WrongTarget):
        ncnn_weights.layout(sources(tmp_path, source).decoder())


def test_a_tied_model_with_another_output_matrix_keeps_both(tmp_path):
    source = shutil.copytree(GQA, tmp_path / "source", copy_function=shutil.copyfile)
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors, source / "model.safetensors")
    runner = GraphRunner(graph(tmp_path, source))
    assert np.abs(runner.feed(IDS[:24]) - reference_logits(source, IDS[:24])).max() < 1e-3


@pytest.mark.parametrize("family", ["gemma", "phi3"])
def test_families_whose_differences_from_llama_are_in_their_tensors(tmp_path, family):
    sizes = {**CONFIGS["llama"], "head_dim": 16, "pad_token_id": None}
    source = tiny_model(family, tmp_path / "source", **sizes)
    runner = GraphRunner(graph(tmp_path, source))
    assert np.abs(runner.feed(IDS) - reference_logits(source, IDS)).max() < 1e-3


def test_a_context_within_the_window_converts(tmp_path):
    source = tiny_model("mistral", tmp_path / "source", sliding_window=24)
    runner = GraphRunner(graph(tmp_path, source, context_length=24))
    assert np.abs(runner.feed(IDS[:24]) - reference_logits(source, IDS[:24])).max() < 1e-3
    with pytest.raises(WeightmillError, match="context of 24"):
        runner.feed([0])


def test_layers_must_be_alike(tmp_path):
    model = sources(tmp_path, MHA).decoder()
    tensors = {**model.tensors, "l1.attn.wo.bias": model.tensors["l1.norm1"]}
    with pytest.raises(WrongTarget, match="layers that differ"):
        ncnn_graph.layout(replace(model, tensors=tensors))


def test_context_length_shrinks_the_tables_and_lifts_their_limit(tmp_path):
    source = tiny_model(
        "llama", tmp_path / "source", max_position_embeddings=1 << 22, **rope("linear", factor=2.0)
    )
    with pytest.raises(WeightmillError, match=f"context_length={1 << 21} or less"):
        build(tmp_path, "model.ncnn.param", source=source)
    entries = ncnn_reader.read(graph(tmp_path, source, context_length=100)).entries
    assert [entry.shape for entry in entries[-2:]] == [(100, 8), (100, 8)]


def test_offsets_go_past_32_bits_but_one_tensor_cannot(tmp_path):
    model = sources(tmp_path, GQA).decoder()

    def with_rows(rows):
        embedding = Tensor("embedding", "BF16", (rows, model.config.d_model))
        return replace(model, tensors={**model.tensors, "wte": embedding})

    most = (2**31 - 1) // model.config.d_model
    (tmp_path / "large.ncnn.param").write_bytes(ncnn_graph.layout(with_rows(most))[0].data)
    nodes = {node.name: node for node in parse(tmp_path / "large.ncnn.param").nodes}
    before_last = sum(map(nbytes, ncnn_weights.layout(with_rows(most))[:-1]))
    assert before_last > 2**34 - 2**10
    assert nodes["rope_sin_row"].parameters[-1] == before_last
    assert nodes["rope_sin"].parameters[-1] == before_last // 4
    with pytest.raises(WrongTarget, match=r"embedding has .* values"):
        ncnn_graph.layout(with_rows(most + 1))


@pytest.mark.parametrize("function", ["cos", "sin"])
def test_tables_are_the_rounded_float64_values(function):
    steps = 500000.0 ** -(np.arange(64) / 64)
    table = RotaryTable("table", "F32", (1 << 18, 64), function, tuple(steps), 1.25)
    for rows in (range(2000), range(table.rows - 2000, table.rows)):
        exact = 1.25 * getattr(np, function)(np.array(rows)[:, None] * steps)
        error = np.abs(table.read(rows, range(64)) - exact)
        assert (error <= np.spacing(np.abs(exact).astype(np.float32)) / 2 + 1e-10).all()
