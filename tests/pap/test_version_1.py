"""Version 1, against the files of the original writer and the logits of pmai."""

import json
import shutil

import numpy as np
import pytest
from checkpoint_forms import edit_json
from models import NATIVE, TEXT, reference_logits, tiny_model
from pap_files import edited, take_apart
from support import VECTORS, build, expected_sha256, sha256
from tokenizers import Tokenizer

from weightmill.errors import WeightmillError
from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import Runner
from weightmill.sources.tokenizers.codec import Codec

each_vector = pytest.mark.parametrize("vector", ["pap-native", "pap-odd"])


def built(folder, vector, dtype, **settings):
    return build(folder, "model.pap", source=VECTORS / vector / "source", dtype=dtype, **settings)


@each_vector
@pytest.mark.parametrize("dtype", ["f32", "f16", "q8"])
def test_the_bytes_are_the_original_writers(tmp_path, capsys, vector, dtype):
    expected = expected_sha256(f"{vector}/model-{dtype}.pap")
    assert sha256(built(tmp_path, vector, dtype)) == expected
    assert "warning" not in capsys.readouterr().err


@each_vector
@pytest.mark.parametrize(
    ("first", "then"), [("f32", "f32"), ("f32", "f16"), ("f32", "q8"), ("f16", "f16"), ("q8", "q8")]
)
def test_requantising_changes_the_dtype_and_nothing_else(tmp_path, vector, first, then):
    source = built(tmp_path / "first", vector, first)
    again = build(tmp_path / "then", "model.pap", source=source, dtype=then)
    assert sha256(again) == expected_sha256(f"{vector}/model-{then}.pap")


@each_vector
def test_ids_and_logits_are_pmais(tmp_path, vector):
    prompt = json.loads((VECTORS / vector / "prompt.json").read_text())
    model = read_decoder(built(tmp_path, vector, "f32"))
    codec = Codec(model.vocabulary)
    assert codec.encode(prompt["text"]) == prompt["pap_ids"]
    assert codec.decode(prompt["pap_ids"]) == prompt["text"]
    expected = np.load(VECTORS / vector / "logits.npy")
    assert np.abs(Runner(model).feed(prompt["pap_ids"]) - expected).max() < 1e-4


def test_a_file_with_padded_q8_blocks_is_the_same_model(tmp_path):
    def pad(pap):
        for tensor in pap.tensors.values():
            tensor.data += bytes(-len(tensor.data) % 34)

    padded = edited(built(tmp_path, "pap-odd", "q8"), tmp_path, pad)
    assert sha256(padded) == expected_sha256("pap-odd/padded-q8.pap")
    mended = build(tmp_path / "then", "model.pap", source=padded, dtype="q8")
    assert sha256(mended) == expected_sha256("pap-odd/model-q8.pap")


def test_a_special_token_decodes_and_is_never_produced(tmp_path):
    vocabulary = read_decoder(built(tmp_path, "pap-odd", "f16")).vocabulary
    codec = Codec(vocabulary)
    assert codec.decode([286]) == "<eos>"
    assert 286 not in codec.encode("a<eos>")
    assert vocabulary.stop_ids == (286,)


def test_renumbering_moves_the_rows_with_the_tokens(tmp_path):
    source = tiny_model(NATIVE, tmp_path / "source", vocab_size=323)
    path = build(tmp_path, "model.pap", source=source, dtype="f32")
    pap, model = take_apart(path.read_bytes()), read_decoder(path)
    assert pap.tokens[:256] == [bytes([byte]) for byte in range(256)]
    assert pap.tokens[319:] == [b"<|endoftext|>", b"[PAD320]", b"[PAD321]", b"[PAD322]"]
    assert pap.header["n_special"] == 4
    theirs = Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids[:100]
    ours = Codec(model.vocabulary).encode(TEXT)[:100]
    assert ours != theirs
    expected = reference_logits(source, theirs)[:, theirs]
    assert np.abs(Runner(model).feed(ours)[:, ours] - expected).max() < 1e-3


def test_a_tied_model_still_gets_its_head(tmp_path):
    source = tiny_model(NATIVE, tmp_path / "source", tie_weights=True)
    path = build(tmp_path, "model.pap", source=source, dtype="f32")
    pap = take_apart(path.read_bytes())
    assert pap.header["tie_weights"] == 1
    assert np.array_equal(pap.tensors["lm_head"].values(), pap.tensors["wte"].values().T)
    headless = edited(path, tmp_path, lambda pap: pap.tensors.pop("lm_head"))
    mended = build(tmp_path / "then", "model.pap", source=headless, dtype="f32")
    assert sha256(mended) == sha256(path)


def test_names_are_sorted_as_strings(tmp_path):
    source = tiny_model(NATIVE, tmp_path / "source", n_layer=11, moe_mask=[0] * 11)
    names = list(take_apart(build(tmp_path, "model.pap", source=source).read_bytes()).tensors)
    assert names == sorted(names)
    assert names.index("l10.norm1") < names.index("l2.norm1")


@each_vector
def test_going_through_version_2_loses_nothing(tmp_path, vector):
    first = built(tmp_path / "1", vector, "f32")
    ways = (
        built(tmp_path / "a", vector, "f32", pap_version=2),
        build(tmp_path / "b", "model.pap", source=first, dtype="f32", pap_version=2),
    )
    for second in ways:
        assert take_apart(second.read_bytes()).header["version"] == 2
        back = build(tmp_path / "back", "model.pap", source=second, dtype="f32", pap_version=1)
        assert sha256(back) == sha256(first)


def test_a_model_that_does_not_fit_gets_version_2_or_a_refusal(tmp_path, capsys):
    source = tiny_model("qwen2", tmp_path / "source")
    reasons = (
        "rotary positions, the silu activation, gated feed-forward layers, grouped heads, bias"
    )
    with pytest.raises(WeightmillError, match=f"{reasons}.* Use pap_version=2"):
        build(tmp_path, "model.pap", source=source, pap_version=1)
    assert not (tmp_path / "output" / "model.pap").exists()

    capsys.readouterr()
    path = build(tmp_path, "model.pap", source=source)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert reasons in line
    assert "`weightmill run` reads and pmai does not" in line
    assert take_apart(path.read_bytes()).header["version"] == 2
    with pytest.raises(WeightmillError, match=reasons):
        build(tmp_path / "then", "model.pap", source=path, pap_version=1)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda t: t["pre_tokenizer"].update(use_regex=True), "splits text before merging"),
        (lambda t: t["pre_tokenizer"].update(add_prefix_space=True), "adds to the text"),
        (lambda t: t.update(normalizer={"type": "NFC"}), "normalises text"),
        (lambda t: t["model"].update(ignore_merges=True), "matches whole words"),
        (lambda t: t["added_tokens"][0].update(special=False), "tokens that are not special"),
        (lambda t: t["model"]["merges"].append(t["model"]["merges"][0]), "each make a new token"),
    ],
)
def test_a_tokenizer_that_pmai_would_get_wrong_does_not_fit(tmp_path, edit, reason):
    source = shutil.copytree(VECTORS / "pap-odd" / "source", tmp_path / "source")
    edit_json(source / "tokenizer.json", edit)
    with pytest.raises(WeightmillError, match=reason):
        build(tmp_path, "model.pap", source=source, pap_version=1)
    assert take_apart(build(tmp_path, "model.pap", source=source).read_bytes()).metadata


def test_a_lower_context_drops_the_later_positions(tmp_path):
    whole = built(tmp_path / "whole", "pap-odd", "f32")
    short = built(tmp_path / "short", "pap-odd", "f32", context_length=7)
    pap, positions = take_apart(short.read_bytes()), take_apart(whole.read_bytes()).tensors["wpe"]
    assert pap.header["max_seq_len"] == 7
    assert np.array_equal(pap.tensors["wpe"].values(), positions.values()[:7])
    again = build(tmp_path / "then", "model.pap", source=whole, dtype="f32", context_length=7)
    assert sha256(again) == sha256(short)


def test_a_dtype_of_gguf_alone_is_refused(tmp_path):
    with pytest.raises(WeightmillError, match="one of f32, f16, q8"):
        built(tmp_path, "pap-odd", "q4_0")
