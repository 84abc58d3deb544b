"""Files from earlier releases, from later ones, and damaged ones."""

import json

import numpy as np
import pytest
from fuzzing import fuzz
from pap_files import STORED, edited
from support import VECTORS, build

from weightmill.errors import WeightmillError
from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import Runner
from weightmill.sources.tokenizers.codec import Codec

# Never make the stored files again: they stand for the files that users have. The ids are those of
# the sources' tokenizers, and the logits are the first 16 at the last position, from transformers
# or from the pap-odd vector.
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_file_still_opens_and_computes(name):
    model, expected = read_decoder(STORED / name), EXPECTED[name]
    assert Codec(model.vocabulary).encode(expected["text"]) == expected["ids"]
    logits = Runner(model).feed(expected["ids"])[-1, :16]
    # Only the version 1 file was rounded on its way to f16.
    assert np.abs(logits - expected["logits"]).max() < (1e-2 if name == "version-1.pap" else 1e-3)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_file_is_still_a_source(tmp_path, name):
    again = build(tmp_path, "model.pap", source=STORED / name, dtype="f16")
    assert again.read_bytes() == (STORED / name).read_bytes()


def model(pap):
    return pap.metadata["model"]


def tokenizer(pap):
    return pap.metadata["tokenizer"]


def rename(pap, old, new):
    pap.tensors[new] = pap.tensors.pop(old)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p: p.header.update(magic=b"GGUF"), "not a .pap file"),
        (lambda p: p.header.update(version=3), "version 3 .* Upgrade weightmill"),
        (lambda p: p.header.update(dtype=3), "dtype 3.* Upgrade weightmill"),
        (lambda p: p.header.update(n_head=0), "n_head is 0"),
        (lambda p: p.header.update(moe_top_k=9), "cannot use 9 of 3 experts"),
        (lambda p: p.header.update(d_ff=5), r"ffn\.w. is .* its header implies"),
        (lambda p: p.tokens.pop(), "vocabulary does not hold"),
        (lambda p: p.merges.__setitem__(0, (0, 9999)), "a merge uses token 9999"),
        (lambda p: p.tensors.pop("norm_final"), "lacks the tensor norm_final"),
        (lambda p: p.tensors.update(wqe=p.tensors["wte"]), "no place for the tensor 'wqe'"),
        (lambda p: rename(p, "wte", "w" * 256), "over the limit of 255"),
    ],
)
@pytest.mark.parametrize("name", ["version-1.pap", "version-2.pap"])
def test_a_fault_is_named(tmp_path, name, edit, message):
    with pytest.raises(WeightmillError, match=rf"(?s)edited\.pap.*{message}"):
        read_decoder(edited(STORED / name, tmp_path, edit))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p: model(p).update(logit_cap=30), "uses 'logit_cap'.* Upgrade weightmill"),
        (lambda p: model(p)["rope"].update(interleaved=True), "uses 'interleaved'"),
        (lambda p: model(p)["routing"].update(groups=2), "uses 'groups'"),
        (lambda p: tokenizer(p).update(lowercase=True), "uses 'lowercase'"),
        (lambda p: p.metadata.update(vision={}), "uses 'vision'"),
        (lambda p: model(p).update(activation="mish"), 'activation is "mish"'),
        (lambda p: model(p)["rope"].update(scaling="ntk"), 'scaling is "ntk"'),
        (lambda p: model(p).update(biases=["moe.router"]), "biases is"),
        (lambda p: model(p).pop("qk_norm"), "lacks 'qk_norm'"),
        (lambda p: tokenizer(p).update(stop_ids=[320]), "stop_ids is"),
        (lambda p: setattr(p.tensors["wte"], "dtype", 7), "dtype 7"),
    ],
)
def test_version_2_refuses_a_feature_that_it_does_not_know(tmp_path, edit, message):
    with pytest.raises(WeightmillError, match=message):
        read_decoder(edited(STORED / "version-2.pap", tmp_path, edit))


def test_info_may_hold_anything_and_survives_requantising(tmp_path):
    source = STORED / "version-2.pap"
    path = edited(source, tmp_path, lambda pap: pap.metadata["info"].update(licence=["MIT"]))
    assert read_decoder(path).config == read_decoder(source).config
    assert b'"licence":["MIT"]' in build(tmp_path, "model.pap", source=path).read_bytes()


@pytest.mark.parametrize("name", ["version-1.pap", "version-2.pap"])
def test_a_file_of_the_wrong_length_is_refused(tmp_path, name):
    data, path = (STORED / name).read_bytes(), tmp_path / name
    for length in [*range(4, 80), *range(80, len(data), 97), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(WeightmillError, match="is truncated"):
            read_decoder(path)
    path.write_bytes(data + bytes(3))
    with pytest.raises(WeightmillError, match="3 bytes follow its last tensor"):
        read_decoder(path)


def test_fuzzed_version_1(tmp_path):
    sample = build(tmp_path, "model.pap", source=VECTORS / "pap-odd" / "source", dtype="q8")
    outcome = fuzz("pap_fuzzing:read_and_run", sample, runs=1000)
    assert outcome["parsed"] and outcome["refused"]


@pytest.mark.parametrize("mutate", [None, "pap_fuzzing:damage_a_section"])
@pytest.mark.parametrize("name", ["version-2.pap", "version-2-sentencepiece.pap"])
def test_fuzzed_version_2(name, mutate):
    outcome = fuzz("pap_fuzzing:read_and_run", STORED / name, runs=600, mutate=mutate)
    assert outcome["parsed"] and outcome["refused"]
