"""Version 2, read as its specification says, and as a source."""

import json
import re
import shutil

import numpy as np
import pytest
from checkpoint_forms import edit_json
from models import END, FAMILIES, tiny_model
from pap_files import put_together, take_apart
from safetensors.numpy import load_file
from sentencepiece import SentencePieceProcessor
from support import ROOT, VECTORS, build, settings_for, sha256
from tokenizer_files import SAMPLES
from tokenizers import AddedToken, Tokenizer

from weightmill.formats.inputs import Sources
from weightmill.formats.pap import json as pap_json
from weightmill.formats.pap.metadata import SCALINGS
from weightmill.formats.pap.read import read_decoder
from weightmill.sources.tokenizers.codec import Codec

TEMPLATE = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    tiny_model("qwen2_moe", folder, vocab_size=325, tie_word_embeddings=True, eos_token_id=[0, 5])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("café crème", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=TEMPLATE))
    return folder


def built(folder, source, dtype="f32"):
    return build(folder, "model.pap", source=source, dtype=dtype, pap_version=2)


@pytest.mark.parametrize("dtype", ["f32", "f16", "q8"])
def test_the_file_is_laid_out_as_specified(tmp_path, qwen, dtype):
    data = built(tmp_path, qwen, dtype).read_bytes()
    pap, number = take_apart(data), ["f32", "f16", "q8"].index(dtype)
    assert put_together(pap) == data
    assert list(pap.header.values())[:-1] == [
        *(b"PAP1", 2, number, 325, 2, 64, 4, 96, 4, 2, 128, 256, 63, 1, 1)
    ]
    assert pap.mask == b"\1\1"
    assert "lm_head" not in pap.tensors
    for name, tensor in pap.tensors.items():
        assert tensor.dtype == (0 if re.search("norm|bias|router", name) else number), name

    saved = load_file(qwen / "model.safetensors")
    for name, expected in {
        "wte": saved["model.embed_tokens.weight"],
        "l1.attn.wk": saved["model.layers.1.self_attn.k_proj.weight"].T,
        "l1.attn.wk.bias": saved["model.layers.1.self_attn.k_proj.bias"][None],
        "l0.moe.exp3.wg": saved["model.layers.0.mlp.experts.3.gate_proj.weight"].T,
        "l0.moe.exp3.w1": saved["model.layers.0.mlp.experts.3.up_proj.weight"].T,
        "l0.moe.shared.router": saved["model.layers.0.mlp.shared_expert_gate.weight"].T,
    }.items():
        bound = np.abs(expected).max() * (0, 2**-11, 1 / 254 + 2**-11)[pap.tensors[name].dtype]
        np.testing.assert_allclose(pap.tensors[name].values(), expected, 0, bound, strict=True)


@pytest.mark.parametrize("at_once", [1, 2, 3, 7, 4096])
def test_json_is_the_same_in_pieces_of_any_size(monkeypatch, at_once):
    monkeypatch.setattr(pap_json, "ITEMS_AT_ONCE", at_once)
    vocab = {token: number for number, token in enumerate('水é"\n🦙\uffffa')}
    value = {"z": {"vocab": vocab, "merges": (("a", "b"),) * 6, "no": {}}, "a": [[], 1e-5, None]}
    whole = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert pap_json.canonical_json(value) == whole.encode()


def test_the_specification_names_every_key(tmp_path, qwen):
    def keys(value):
        for key, inner in value.items():
            yield key
            yield from keys(inner) if isinstance(inner, dict) else ()

    metadata = take_apart(built(tmp_path, qwen).read_bytes()).metadata
    page = (ROOT / "docs" / "formats" / "pap.md").read_text()
    used = {*keys(metadata), *(key for scaling in SCALINGS.values() for key in scaling)}
    assert used <= set(re.findall(r"`(\w+)`", page))


def test_the_tokenizer_section_serves_the_tokenizers_library(tmp_path, qwen):
    pap = take_apart(built(tmp_path, qwen).read_bytes())
    stored = Tokenizer.from_str(pap.tokenizer[5 * 325 :].decode())
    original = Tokenizer.from_file(str(qwen / "tokenizer.json"))
    for text in (*SAMPLES, f"a café crème{END}"):
        ids = original.encode(text).ids
        assert stored.encode(text).ids == ids
        assert b"".join(pap.tokens[number] for number in ids) == text.encode()
    types = pap.tokenizer[4 * 325 : 5 * 325]
    assert [types[number] for number in (0, 1, 320, 321)] == [3, 1, 4, 5]
    assert pap.metadata["tokenizer"]["chat_templates"] == {"default": TEMPLATE}
    assert pap.metadata["tokenizer"]["stop_ids"] == [0, 5]


def test_a_sentencepiece_model_travels_in_the_file(tmp_path):
    source = shutil.copytree(VECTORS / "llama-gqa" / "source", tmp_path / "source")
    original = SentencePieceProcessor(str(source / "tokenizer.model"))
    path = built(tmp_path, source)
    shutil.rmtree(source)
    pap, codec = take_apart(path.read_bytes()), Codec(read_decoder(path).vocabulary)
    assert pap.metadata["tokenizer"]["format"] == "sentencepiece"
    stored = SentencePieceProcessor(model_proto=pap.tokenizer[5 * len(pap.tokens) :])
    for text in SAMPLES:
        assert codec.encode(text, special=False) == stored.encode(text) == original.encode(text)


@pytest.mark.parametrize("family", [*FAMILIES, "added tokens", "sentencepiece"])
def test_reading_gives_back_the_model(tmp_path, qwen, family):
    others = {"added tokens": qwen, "sentencepiece": VECTORS / "llama-gqa" / "source"}
    source = others.get(family) or tiny_model(family, tmp_path / "source")
    model = Sources(settings_for(tmp_path, source=source)).decoder()
    again = read_decoder(built(tmp_path, source))
    assert again.config == model.config
    ours, theirs = (vars(each.vocabulary).copy() for each in (again, model))
    assert ours.pop("definition") == json.loads(json.dumps(theirs.pop("definition")))
    assert ours == theirs
    assert again.tensors.keys() == model.tensors.keys()
    for name, tensor in model.tensors.items():
        assert np.array_equal(again.tensors[name].load(), tensor.load()), name


@pytest.mark.parametrize(("first", "then"), [("f32", "f16"), ("f32", "q8"), ("q8", "q8")])
def test_requantising_gives_what_the_checkpoint_gives(tmp_path, qwen, first, then):
    source = built(tmp_path / "first", qwen, first)
    again = build(tmp_path / "then", "model.pap", source=source, dtype=then)
    assert sha256(again) == sha256(built(tmp_path / "direct", qwen, then))


def test_widening_q8_gives_the_values_that_it_stands_for(tmp_path, qwen):
    source = built(tmp_path / "first", qwen, "q8")
    narrow, wide = (take_apart(p.read_bytes()) for p in (source, built(tmp_path, source)))
    for name, tensor in narrow.tensors.items():
        assert np.array_equal(wide.tensors[name].values(), tensor.values()), name


@pytest.mark.parametrize("target", ["model.gguf", "model.ncnn.bin", "model_tokenizer.bin"])
def test_other_targets_are_the_same_from_the_file(tmp_path, target):
    source = VECTORS / "llama-gqa" / "source"
    through = build(tmp_path / "through", target, source=built(tmp_path, source))
    assert sha256(through) == sha256(build(tmp_path / "direct", target, source=source))


def test_the_spelling_of_the_sources_json_does_not_show(tmp_path, qwen):
    source = shutil.copytree(qwen, tmp_path / "source")
    for path in source.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True, indent=3))
    assert sha256(built(tmp_path / "respelled", source)) == sha256(built(tmp_path, qwen))
