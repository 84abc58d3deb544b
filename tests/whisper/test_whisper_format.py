"""ggml-model.bin, against the original converter's digests, transformers and whisper.cpp."""

import hashlib
import re
import subprocess

import numpy as np
import pytest
from fuzzing import fuzz
from safetensors.numpy import load_file
from support import build, require, sha256
from whisper_models import tiny_whisper

from weightmill.errors import WeightmillError
from weightmill.formats.whisper.mel import mel_filters
from weightmill.formats.whisper.read import read
from weightmill.runtime.whisper_cpp import transcribe

TARGET = "ggml-model.bin"
TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
DIGESTS = {
    "f16": "bf4711d269a0c0bc7d8411fc2d78d4c6727a215406da46c42975e15684b01746",
    "f32": "b5bf7585d2a96f5cd1da22b12f18c49889b889022a10f6fd7b5630431332b2c0",
}
# Of the arrays in whisper/assets/mel_filters.npz, in openai/whisper at c0d2f62.
OPENAI_FILTERS = {
    80: "4f2701b1d287d74a0dc9871026e9519d98cb76426615f2539b0d151a0ae4ec2e",
    128: "2a5f9822897750e047c85dea37cc268d3be0ecfd23c28a5f10da129d99d05afe",
}
SENTENCE = "the weather is very good today and we are going home"
SMALL = {"max_source_positions": 8, "max_target_positions": 10, "d_model": 32}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"), **SMALL)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    command = [require("flite"), "-voice", "slt", "-o", path, "-t", SENTENCE]
    subprocess.run(command, check=True)
    return path


def quantized(path, kind):
    result = path.with_name(f"{kind}.bin")
    command = [require("whisper-quantize"), path, result, kind]
    subprocess.run(command, check=True, capture_output=True)
    return result


@pytest.mark.hub
@pytest.mark.parametrize("dtype", DIGESTS)
def test_tiny_has_the_original_converters_digest(tmp_path, dtype):
    assert sha256(build(tmp_path, TARGET, source=TINY, dtype=dtype)) == DIGESTS[dtype]


@pytest.mark.hub
@pytest.mark.parametrize(("model", "dtype"), [(TINY, "f16"), (TINY, "q8"), (BASE, "f16")])
def test_whisper_cpp_transcribes_speech(tmp_path, speech, model, dtype):
    require("whisper-cli")
    heard = transcribe(build(tmp_path, TARGET, source=model, dtype=dtype), speech)
    assert re.findall(r"\w+", heard.lower()) == SENTENCE.split()


@pytest.mark.parametrize("model", [None, pytest.param(TINY, marks=pytest.mark.hub)])
def test_q8_is_what_whisper_quantize_makes_of_f16(tmp_path, source, model):
    expected = quantized(build(tmp_path, TARGET, source=model or source, dtype="f16"), "q8_0")
    assert sha256(build(tmp_path, TARGET, source=model or source, dtype="q8")) == sha256(expected)


def test_whisper_cpp_runs_128_bins_and_a_shallow_decoder_from_bf16(tmp_path, speech):
    require("whisper-cli")
    source = tiny_whisper(
        tmp_path / "source", "bfloat16", num_mel_bins=128, decoder_layers=1, vocab_size=51_866
    )
    path = build(tmp_path, TARGET, source=source)
    assert transcribe(path, speech) != ""

    path.with_name("short.bin").write_bytes(path.read_bytes()[:-300])
    with pytest.raises(WeightmillError, match="could not transcribe"):
        transcribe(path.with_name("short.bin"), speech)
    with pytest.raises(WeightmillError, match="could not transcribe"):
        transcribe(path, source / "config.json")


def test_f32_is_warned_of_because_whisper_cpp_aborts_on_it(tmp_path, speech, capfd):
    require("whisper-cli")
    path = build(tmp_path, TARGET, source=tiny_whisper(tmp_path / "source"), dtype="f32")
    assert "aborts on an f32 model" in capfd.readouterr().err
    with pytest.raises(WeightmillError, match=r"GGML_ASSERT.*F16"):
        transcribe(path, speech)


def test_a_missing_runtime_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(WeightmillError, match="whisper-cli is not on PATH"):
        transcribe(tmp_path / TARGET, tmp_path / "speech.wav")


@pytest.mark.parametrize("bins", [80, 128])
def test_mel_filters_are_openais_and_near_transformers(bins):
    from transformers import WhisperFeatureExtractor

    expected = WhisperFeatureExtractor(feature_size=bins).mel_filters.T
    np.testing.assert_allclose(mel_filters(bins), expected, rtol=2e-7, atol=1e-15)
    assert hashlib.sha256(mel_filters(bins)).hexdigest() == OPENAI_FILTERS[bins]


def test_f32_tensors_of_an_f16_file_are_not_rounded(tmp_path, source):
    saved = load_file(source / "model.safetensors")
    weights = read(build(tmp_path, TARGET, source=source, dtype="f16")).weights
    assert len(weights) == len(saved)
    for ours, theirs, dtype in [
        ("encoder.conv1.weight", "encoder.conv1.weight", np.float16),
        ("encoder.conv2.bias", "encoder.conv2.bias", np.float32),
        ("encoder.positional_embedding", "encoder.embed_positions.weight", np.float32),
        ("decoder.positional_embedding", "decoder.embed_positions.weight", np.float32),
        (
            "decoder.blocks.1.cross_attn_ln.bias",
            "decoder.layers.1.encoder_attn_layer_norm.bias",
            "f",
        ),
        (
            "decoder.blocks.0.attn.key.weight",
            "decoder.layers.0.self_attn.k_proj.weight",
            np.float16,
        ),
        ("decoder.token_embedding.weight", "decoder.embed_tokens.weight", np.float16),
    ]:
        expected = saved[f"model.{theirs}"].astype(dtype)
        np.testing.assert_array_equal(weights[ours].values.load(), expected, strict=True)


@pytest.mark.parametrize("kind", ["q8_0", "q5_1", "q4_0"])
def test_the_reader_decodes_whisper_quantizes_files(tmp_path, source, kind):
    contents = read(quantized(build(tmp_path, TARGET, source=source), kind))
    weight = contents.weights["encoder.blocks.1.mlp.2.weight"]
    expected = load_file(source / "model.safetensors")["model.encoder.layers.1.fc2.weight"]
    assert weight.encoding == kind
    assert np.abs(weight.values.load() - expected).max() < np.abs(expected).max() / 7


@pytest.mark.parametrize("dtype", ["f16", "q8"])
def test_fuzzed_files_parse_or_are_refused(tmp_path, monkeypatch, dtype):
    # Few filters and tokens, so that the damage falls on tensors' headers too.
    monkeypatch.setattr("weightmill.formats.whisper.write.check", lambda model, dtype: None)
    source = tiny_whisper(
        tmp_path / "source", **SMALL, vocab_size=300, num_mel_bins=1, encoder_layers=1
    )
    sample = build(tmp_path, TARGET, source=source, dtype=dtype)
    outcome = fuzz("weightmill.formats.whisper.read:read", sample, span=4096)
    assert outcome["parsed"] > 20 and outcome["refused"] > 20
