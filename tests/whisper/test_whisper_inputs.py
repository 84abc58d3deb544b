"""Whisper fine-tunes as people save them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import VECTORS, build, settings_for, sha256
from whisper_models import tiny_whisper

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.inputs import Sources
from weightmill.formats.whisper import write as whisper
from weightmill.formats.whisper.read import read

TARGET = "ggml-model.bin"
SMALL = {"max_source_positions": 8, "max_target_positions": 12, "d_model": 32}
EMBEDDING = "model.decoder.embed_tokens.weight"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    source = tiny_whisper(folder / "source", **SMALL)
    return source, sha256(build(folder, TARGET, source=source))


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean[0], tmp_path / "source")


def json_with(name, **changes):
    def edit(source):
        path = source / name
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return edit


def config_with(**changes):
    return json_with("config.json", **changes)


def without(*names):
    return lambda source: [(source / name).unlink() for name in names]


def tensors(change):
    def edit(source):
        path = source / "model.safetensors"
        save_file(change(load_file(path)), path)

    return edit


def renamed(old, new):
    return tensors(lambda saved: {name.replace(old, new): saved[name] for name in saved})


def as_pickle(source):
    import torch
    from transformers import WhisperForConditionalGeneration

    state = WhisperForConditionalGeneration.from_pretrained(source).state_dict()
    assert "proj_out.weight" in state
    torch.save(state, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()


def as_shards(source):
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(source)
    (source / "model.safetensors").unlink()
    model.save_pretrained(source, max_shard_size="50KB")


SAME = {
    "max_length null": config_with(max_length=None),
    "max_length 1024": config_with(max_length=1024),
    "a default left null": config_with(num_mel_bins=None, activation_function=None),
    "no vocab.json": without("vocab.json"),
    "no added_tokens.json": without("added_tokens.json"),
    "no tokenizer.json": without("tokenizer.json"),
    "tokenizer.json alone": without("vocab.json", "added_tokens.json", "preprocessor_config.json"),
    "stored mel filters": json_with("preprocessor_config.json", mel_filters=[[0.5]]),
    "proj_out stored": tensors(lambda saved: saved | {"proj_out.weight": saved[EMBEDDING]}),
    "proj_out stored alone": renamed(EMBEDDING, "proj_out.weight"),
    "no model prefix": renamed("model.", ""),
    "pickle": as_pickle,
    "shards": as_shards,
}
REFUSED = {
    "proj_out.weight differs": tensors(
        lambda saved: saved | {"proj_out.weight": np.nextafter(saved[EMBEDDING], 1)}
    ),
    r"proj_out.weight has shape \(2, 32\)": tensors(
        lambda saved: saved | {"proj_out.weight": saved[EMBEDDING][:2]}
    ),
    "no proj_out.weight": config_with(tie_word_embeddings=False),
    r"(?s)no model.encoder.conv1.bias.*conv1.offset has no place": renamed("1.bias", "1.offset"),
    "decoder.layers.1.* has no place": config_with(decoder_layers=1),
    r"conv1.weight has shape \(32, 80, 3\)": config_with(num_mel_bins=128),
    "embed_tokens.weight is I8": tensors(
        lambda saved: saved | {EMBEDDING: saved[EMBEDDING].astype(np.int8)}
    ),
    "embed_tokens.weight holds NaN": tensors(
        lambda saved: (
            saved | dict.fromkeys([EMBEDDING, "proj_out.weight"], saved[EMBEDDING] * np.nan)
        )
    ),
    "neither vocab.json nor tokenizer.json": without("vocab.json", "tokenizer.json"),
    "'<new>' has id 51865": json_with("added_tokens.json", **{"<new>": 51_865}),
    "'late' has id 50299 where 50258": json_with("vocab.json", late=50_299),
    "does not map tokens to ids": json_with("vocab.json", late="7"),
    r"vocab.json is malformed": json_with("vocab.json", **{"\ud800": 50_258}),
    "d_model is '32'": config_with(d_model="32"),
    "encoder_layers is 1000000000": config_with(encoder_layers=10**9),
    r"decoder_attention_heads \(5\) must divide": config_with(decoder_attention_heads=5),
    "scaled for the encoder's 2": config_with(decoder_attention_heads=4),
    "hop_length is 320": json_with("preprocessor_config.json", hop_length=320),
    r"take <\|transcribe\|> to be 50359, where it is 50360": json_with(
        "generation_config.json", task_to_id={"transcribe": 50_360}
    ),
    r"'<laugh>' \(51000\) for a timestamp": json_with("added_tokens.json", **{"<laugh>": 51_000}),
    "activation_function is relu": config_with(activation_function="relu"),
}


@pytest.mark.parametrize("form", SAME)
def test_the_same_bytes_as_the_clean_form(tmp_path, clean, source, form):
    SAME[form](source)
    assert sha256(build(tmp_path, TARGET, source=source)) == clean[1]


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(tmp_path, source, message):
    REFUSED[message](source)
    with pytest.raises(WeightmillError, match=message):
        build(tmp_path, TARGET, source=source)
    assert not (tmp_path / "output" / TARGET).exists()


@pytest.mark.hub
def test_tiny_saved_again_by_transformers_gives_the_same_bytes(tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    expected = sha256(build(tmp_path, TARGET, source="openai/whisper-tiny"))
    for kind in (WhisperForConditionalGeneration, WhisperProcessor):
        kind.from_pretrained("openai/whisper-tiny").save_pretrained(tmp_path / "tuned")
    assert sha256(build(tmp_path, TARGET, source=tmp_path / "tuned")) == expected


def test_bf16_with_128_bins_and_a_shallow_decoder_converts(tmp_path):
    from safetensors.torch import load_file as load_torch

    source = tiny_whisper(
        tmp_path / "source", "bfloat16", **SMALL, num_mel_bins=128, decoder_layers=1
    )
    contents = read(build(tmp_path, TARGET, source=source, dtype="f32"))
    keys = ("num_mel_bins", "encoder_layers", "decoder_layers", "max_target_positions")
    assert [contents.metadata[key] for key in keys] == [128, 2, 1, 12]
    expected = load_torch(source / "model.safetensors")["model.encoder.conv1.weight"].float()
    assert np.array_equal(contents.weights["encoder.conv1.weight"].values.load(), expected)


def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, source):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import WhisperForConditionalGeneration

    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(WhisperForConditionalGeneration.from_pretrained(source), lora)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(source, tmp_path / "merged"))

    ours = read(build(tmp_path, TARGET, source=source, adapter=tmp_path / "adapter", dtype="f32"))
    theirs = read(build(tmp_path / "peft", TARGET, source=merged, dtype="f32"))
    for name, weight in theirs.weights.items():
        np.testing.assert_allclose(
            ours.weights[name].values.load(), weight.values.load(), atol=1e-6
        )


@pytest.mark.parametrize("dtype", ["f16", "q8"])
def test_a_value_beyond_f16_names_the_tensor_and_f32(tmp_path, source, dtype):
    tensors(lambda saved: saved | {EMBEDDING: saved[EMBEDDING] * 1e6})(source)
    with pytest.raises(WeightmillError, match=r"embed_tokens.*dtype=f32"):
        build(tmp_path, TARGET, source=source, dtype=dtype)


def test_shapes_that_the_runtime_assumes_are_required(tmp_path):
    source = tiny_whisper(tmp_path / "narrow", **SMALL, decoder_ffn_dim=64)
    with pytest.raises(WeightmillError, match="decoder_ffn_dim is 64"):
        build(tmp_path, TARGET, source=source)
    source = tiny_whisper(tmp_path / "ragged", **(SMALL | {"d_model": 48}))
    with pytest.raises(WeightmillError, match="d_model is 48"):
        build(tmp_path, TARGET, source=source, dtype="q8")


def test_a_language_model_is_the_wrong_source(tmp_path):
    settings = settings_for(tmp_path, source=VECTORS / "llama-mha" / "source")
    with pytest.raises(WrongTarget, match="not a Whisper model"):
        whisper.describe(Sources(settings), settings)


@pytest.mark.parametrize(("rows", "warned"), [(51_863, True), (51_864, False)])
def test_an_unknown_vocabulary_size_that_runs_is_warned_of(tmp_path, capfd, rows, warned):
    source = tiny_whisper(tmp_path / "source", **SMALL, vocab_size=rows)
    build(tmp_path, TARGET, source=source)
    said = capfd.readouterr().err
    assert ("number of languages" in said) == warned
    assert "hears 0.16 s at a time" in said


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"vocab_size": 400}, "fewer than 50364"),
        ({"vocab_size": 51_867}, "aborts above 51866"),
        ({"decoder_layers": 55, "d_model": 4}, "decoder_layers is 55, over 54"),
        ({"max_target_positions": 9}, "too few to decode"),
    ],
)
def test_a_size_on_which_the_runtime_fails_is_refused(tmp_path, sizes, message):
    source = tiny_whisper(tmp_path / "source", **(SMALL | sizes))
    with pytest.raises(WrongTarget, match=message):
        build(tmp_path, TARGET, source=source)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(51_865, "to be 50359, where it is 50360"), (51_864, "to be 50258, where it is 50259")],
)
def test_the_ids_are_those_that_the_runtime_derives(tmp_path, rows, message):
    source = tiny_whisper(tmp_path / "source", **SMALL, vocab_size=rows)
    moved = {"<|transcribe|>": 50_360} if rows == 51_865 else {"<|en|>": 50_259}
    json_with("added_tokens.json", **moved)(source)
    with pytest.raises(WrongTarget, match=message):
        build(tmp_path, TARGET, source=source)


@pytest.mark.hub
def test_one_added_token_does_not_pass_for_large_v3(tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    processor.tokenizer.add_tokens(["<|xx|>"], special_tokens=True)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "tuned")
    with pytest.raises(WrongTarget, match=r"translate\|> to be 50359, where it is 50358"):
        build(tmp_path, TARGET, source=tmp_path / "tuned")
