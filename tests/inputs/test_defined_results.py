"""Sources that leave a choice open get the documented result."""

import shutil

import numpy as np
import pytest
import torch
from checkpoint_forms import edit_json, weights_of, with_weights
from fp8_models import signatures
from gguf_files import fields_of
from input_forms import (
    DECODERS,
    GGUF,
    GRAPH,
    NCNN,
    PAP,
    SCALINGS,
    TOKENIZER,
    WITH_TOKENS,
    contents_of,
    digests,
    for_targets,
)
from models import TEXT, TOKENS, reference_logits, tiny_model
from support import require
from tokenizers import Tokenizer

from weightmill.formats.ncnn.read import read_tokens, spelled
from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import Runner
from weightmill.runtime.generation import load
from weightmill.runtime.llama_cpp import evaluate
from weightmill.runtime.ncnn import GraphRunner

MTP = "model.layers.2."


@for_targets(WITH_TOKENS)
@pytest.mark.parametrize(("kind", "name"), [("gpt2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_vocab_and_merges_take_their_classes_default(mill, tmp_path, capfd, target, kind, name):
    source = shutil.copytree(mill.source(kind), tmp_path / "source")
    edit_json(source / "tokenizer_config.json", lambda config: config.update(tokenizer_class=name))
    expected = digests(mill.build(tmp_path, target, source))
    assert "pre-tokenizer" not in capfd.readouterr().err
    Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(source))
    (source / "tokenizer.json").unlink()
    assert digests(mill.build(tmp_path, target, source)) == expected
    assert f"the default of {name} is used" in capfd.readouterr().err


def tokens_in(path):
    return spelled(read_tokens(path)) if path.name == TOKENIZER else contents_of(path).tokens


@for_targets(WITH_TOKENS)
def test_spare_embedding_rows_get_unused_tokens_and_no_id_moves(mill, tmp_path, target):
    source = tiny_model("llama", tmp_path / "source", vocab_size=TOKENS + 32)
    tokens = tokens_in(mill.build(tmp_path, target, source))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    assert len(tokens) == TOKENS + 32
    assert tokens[:TOKENS] == tokens_in(mill.clean(target))
    assert b"".join(tokens[id_] for id_ in tokenizer.encode(TEXT).ids).decode() == TEXT
    assert not set(tokens[TOKENS:]) & set(tokens[:TOKENS]) - {b""}


def declare_mtp(source):
    edit_json(source / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    return source


def with_mtp_layer(clean, folder):
    state = weights_of(clean)
    layer = {n.replace(".1.", ".2.", 1): -t for n, t in state.items() if ".layers.1." in n}
    layer[f"{MTP}eh_proj.weight"] = torch.ones(64, 128)
    return declare_mtp(with_weights(clean, folder, state | layer))


@for_targets([*DECODERS, "experts"])
def test_declared_mtp_layers_that_are_absent(mill, tmp_path, capfd, target):
    output = mill.build(tmp_path, target, declare_mtp(mill.copy_for(target, tmp_path)))
    assert "declares 1 MTP layer" in capfd.readouterr().err
    assert digests(output) == digests(mill.clean(target))


def test_bf16_warns_of_declared_mtp_layers_that_are_absent(mill, tmp_path, capfd):
    output = mill.build(tmp_path, "bf16", declare_mtp(mill.copy_for("bf16", tmp_path)))
    assert "declares 1 MTP layer" in capfd.readouterr().err
    assert signatures(weights_of(output)) == signatures(weights_of(mill.source_for("bf16")))


@for_targets([*DECODERS, "experts"])
def test_mtp_layers_that_the_format_cannot_hold(mill, tmp_path, capfd, target):
    source = with_mtp_layer(mill.source_for(target), tmp_path / "source")
    output, said = mill.build(tmp_path, target, source), capfd.readouterr().err
    assert MTP in said and "left out" in said
    assert digests(output) == digests(mill.clean(target))


@for_targets(["bf16", "merged"])
def test_checkpoint_targets_keep_mtp_layers(mill, tmp_path, target):
    source = with_mtp_layer(mill.source_for(target), tmp_path / "source")
    output = mill.build(tmp_path, target, source, mtp_prefix=None)
    assert signatures(weights_of(output)) == signatures(weights_of(source))


@pytest.mark.parametrize(("kind", "name"), [("gpt2", "gpt-2"), ("qwen2", "qwen2")])
def test_a_pre_tokenizer_is_known_by_its_structure(mill, tmp_path, kind, name):
    def edit(tokenizer):
        model = tokenizer["model"]
        for number, pair in enumerate(model["merges"][20:]):
            model["vocab"][f"<reserved{number}>"] = model["vocab"].pop("".join(pair))
        del model["merges"][20:]

    source = shutil.copytree(mill.source(kind), tmp_path / "source")
    edit_json(source / "tokenizer.json", edit)
    assert fields_of(mill.build(tmp_path, GGUF, source))["tokenizer.ggml.pre"] == name
    expected = Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids
    assert (
        expected != Tokenizer.from_file(str(mill.source(kind) / "tokenizer.json")).encode(TEXT).ids
    )
    assert load(mill.build(tmp_path, PAP, source)).encode(TEXT) == expected


def logits_of(mill, folder, target, source):
    """Token ids, and the logits that the target's runtime gives for them."""
    output = mill.build(folder, target, source, dtype="f32")
    if target == GGUF:
        require("llama-tokenize")
        return evaluate(output, TEXT[:200])
    ids = list(range(1, 41))
    if target == PAP:
        return ids, Runner(read_decoder(output)).feed(ids)
    return ids, GraphRunner(mill.build(folder, GRAPH, source)).feed(ids)


@for_targets([PAP, GGUF, NCNN])
@pytest.mark.parametrize("kind", ["linear", "llama3", "yarn"])
def test_rotary_scaling_is_carried(mill, tmp_path, target, kind):
    source = mill.copy_for(target, tmp_path)
    rope = {"rope_type": kind, **SCALINGS[kind]}
    edit_json(source / "config.json", lambda config: config["rope_parameters"].update(rope))
    ids, logits = logits_of(mill, tmp_path, target, source)
    scaled, plain = (
        reference_logits(folder, ids)[-len(logits) :] for folder in (source, mill.source("llama"))
    )
    assert np.abs(logits - scaled).max() < np.abs(plain - scaled).max() / 50


@for_targets(DECODERS)
def test_an_unknown_rotary_scaling_is_refused(mill, tmp_path, target):
    source, rope = mill.copy_for(target, tmp_path), {"rope_type": "spiral", "factor": 2.0}
    edit_json(source / "config.json", lambda config: config["rope_parameters"].update(rope))
    assert "spiral" in mill.refusal(target, source)
