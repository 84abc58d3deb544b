"""Reading and running ncnn files, sound and damaged."""

import json
import random
import shutil

import numpy as np
import pytest
from fuzzing import fuzz
from support import VECTORS, build

from weightmill.errors import WeightmillError
from weightmill.formats.ncnn.read import SUFFIXES, read, siblings
from weightmill.runtime import ncnn_ops
from weightmill.runtime.ncnn import GraphRunner

GQA = VECTORS / "llama-gqa"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gqa")
    return [build(folder, f"model{suffix}", source=GQA / "source") for suffix in SUFFIXES]


@pytest.fixture
def files(built, tmp_path):
    for path in built:
        shutil.copyfile(path, tmp_path / path.name)
    return siblings(tmp_path / built[0].name)


def test_entries_cover_the_weights_exactly(files):
    contents = read(files.weights)
    assert sum(entry.nbytes for entry in contents.entries) == files.weights.stat().st_size
    assert len(contents.tokens) == contents.entries[0].shape[0] == 352


def test_a_graph_alone_lists_its_arrays_and_does_not_run(files):
    entries = read(files.graph).entries
    files.weights.unlink()
    files.tokenizer.unlink()
    assert (read(files.graph).entries, read(files.graph).weights) == (entries, {})
    with pytest.raises(WeightmillError, match=r"needs its weights.*model\.ncnn\.bin"):
        GraphRunner(files.graph)


def test_weights_alone_name_the_graph(files):
    files.graph.unlink()
    with pytest.raises(WeightmillError, match=r"needs .*model\.ncnn\.param"):
        read(files.weights)


@pytest.mark.parametrize("use", [read, GraphRunner])
def test_weights_of_another_size_are_refused(files, use):
    files.weights.write_bytes(files.weights.read_bytes()[:-4])
    with pytest.raises(WeightmillError, match="same source and settings"):
        use(files.graph)


def test_damage_to_a_repeated_head_shows(files):
    entries = read(files.graph).entries
    last = next(place for place, entry in enumerate(entries) if "att_wv" in entry.name)
    values = np.fromfile(files.weights, np.float32)
    values[sum(entry.nbytes for entry in entries[: last + 1]) // 4 - 1] += 1
    values.tofile(files.weights)
    assert np.isnan(read(files.graph).weights["l0.attn.wv"].values.load()).sum() == 1


def test_node_order_is_free(files):
    lines = files.graph.read_text().split("\n")
    files.graph.write_text(
        "\n".join(lines[:2] + random.Random(0).sample(lines[2:], len(lines) - 2))
    )
    ids = json.loads((GQA / "prompt.json").read_bytes())["ids"]
    assert np.abs(GraphRunner(files.graph).feed(ids) - np.load(GQA / "logits.npy")).max() < 1e-3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7767517", "7767518", "Line 1"),
        ("Swish_t", "Gelu_t", "no operation 'Gelu_t'"),
        ("\nInput_t input", "\n\nInput_t input", "Line 3"),
        (" 0=Square", "", "takes 1 inputs and 1 parameters"),
        ("1 1 in 1 ", "1 1 output 1 ", "cycle"),
        ("1 1 in 1 ", "1 1 nowhere 1 ", "no node makes the blob 'nowhere'"),
        ("0 1 freqs_sin", "0 1 freqs_cos", "made twice"),
        ("2 1 k_cache_0", "2 1 v_cache_0", "layer0_att_k_concat fails"),
        ("0=3 1=-1 2=4", "0=3 1=-1 2=5", "reshape fails"),
    ],
)
def test_a_damaged_graph_is_refused_with_the_place(files, old, new, message):
    text = files.graph.read_text()
    assert old in text
    files.graph.write_text(text.replace(old, new))
    with pytest.raises(WeightmillError, match=message):
        GraphRunner(files.graph).feed([1])


def test_a_token_beyond_the_embedding_is_refused(files):
    with pytest.raises(WeightmillError, match="no row 352"):
        GraphRunner(files.graph).feed([352])


def test_unequal_shapes_go_by_row_before_by_column():
    pair = np.array([1, 2], np.float32)
    by_row = ncnn_ops.binary(np.zeros((2, 2), np.float32), pair, "Add", "Tensor")
    by_column = ncnn_ops.binary(np.zeros((1, 2), np.float32), pair, "Add", "Tensor")
    assert (by_row.tolist(), by_column.tolist()) == ([[1, 1], [2, 2]], [[1, 2]])


def test_fuzzed_graphs_run_or_are_refused(files):
    outcome = fuzz(
        "ncnn_fuzzing:read_and_run",
        files.graph,
        runs=600,
        mutate="ncnn_fuzzing:damage_words",
        beside=[files.weights],
    )
    assert outcome["parsed"] > 20 and outcome["refused"] > 20


def test_fuzzed_tokenizers_parse_or_are_refused(files):
    outcome = fuzz("ncnn_fuzzing:read_and_encode", files.tokenizer)
    assert outcome["parsed"] > 20 and outcome["refused"] > 20
