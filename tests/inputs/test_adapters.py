"""An adapter reaches every target as PEFT's float32 merge does."""

import json
import shutil

import numpy as np
import pytest
import torch
from adapters import load_base, save_merged, tiny_adapter
from checkpoint_forms import edit_json, weights_of, with_weights
from input_forms import (
    GGUF,
    GRAPH,
    NCNN,
    PAP,
    TOKENIZER,
    WHISPER,
    contents_of,
    digests,
    for_targets,
)
from mock_hub import serving
from models import TOKENS, tiny_model
from safetensors.torch import save_file
from support import build, finish, plan, start
from tokenizers import Tokenizer

from weightmill.formats.ncnn.read import read_tokens
from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import Runner
from weightmill.runtime.ncnn import GraphRunner

ATTENTION = ["q_proj", "k_proj", "v_proj"]
STACKED = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 20}, "use_rslora": True}
LORAS = {
    "llama": {"target_modules": "all-linear", "modules_to_save": ["lm_head"], **PATTERNS},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    "qwen3_moe": {**STACKED, "target_modules": ATTENTION},
    "granitemoe": {**STACKED, "target_modules": ATTENTION},
    "whisper": {"target_modules": [*ATTENTION, "fc1", "conv1"], "modules_to_save": ["conv2"]},
}


@pytest.fixture(scope="module")
def tuned(mill, tmp_path_factory):
    """A base, an adapter of it, and PEFT's merge of the two."""
    root = tmp_path_factory.mktemp("tuned")

    def tuned(kind):
        base, adapter, merged = mill.source(kind), root / kind / "adapter", root / kind / "merged"
        if not merged.exists():
            save_merged(tiny_adapter(base, adapter, **LORAS[kind]), base, merged)
        return base, adapter, merged

    return tuned


def adapter_for(mill, tuned, tmp_path, target):
    """output/merged takes only an adapter of the layer that it adds."""
    if target != "merged":
        return tuned(mill.kind_for(target))[1]
    options = {"target_modules": ATTENTION, "layers_to_transform": [1]}
    tiny_adapter(mill.source("llama"), tmp_path / "adapter", **options)
    return tmp_path / "adapter"


def values_in(mill, folder, target, source, **settings):
    if target == NCNN:
        for companion in (GRAPH, TOKENIZER):
            mill.build(folder, companion, source, **settings)
    weights = contents_of(mill.build(folder, target, source, **settings)).weights
    return {name: weight.values.load().astype(np.float32) for name, weight in weights.items()}


def assert_rounded_once(ours, theirs):
    """Sums that differ in float32's last bit round apart very seldom. Rounding twice is common."""
    assert ours.keys() == theirs.keys()
    differing = sum(np.count_nonzero(np.abs(ours[n] - theirs[n]) > 1e-6) for n in theirs)
    assert differing < sum(values.size for values in theirs.values()) / 1000


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        *((kind, target) for kind in ("llama", "gpt2") for target in (PAP, GGUF, NCNN)),
        *((kind, target) for kind in ("qwen3_moe", "granitemoe") for target in (PAP, GGUF)),
        ("whisper", WHISPER),
    ],
)
def test_float32_equals_pefts_merge(mill, tuned, tmp_path, kind, target):
    base, adapter, merged = tuned(kind)
    ours = values_in(mill, tmp_path / "ours", target, base, adapter=adapter, dtype="f32")
    theirs = values_in(mill, tmp_path / "peft", target, merged, dtype="f32")
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, 0, 1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *((target, dtype) for target in (PAP, GGUF, WHISPER) for dtype in ("f16", "q8")),
        *[(GGUF, "bf16"), (GGUF, "q4_0"), ("experts", "f16")],
    ],
)
def test_a_bf16_base_is_rounded_once(mill, tmp_path, target, dtype):
    kind = mill.kind_for(target)
    state = {name: tensor.bfloat16() for name, tensor in weights_of(mill.source(kind)).items()}
    base, adapter = with_weights(mill.source(kind), tmp_path / "base", state), tmp_path / "adapter"
    merged = save_merged(tiny_adapter(base, adapter, **LORAS[kind]), base, tmp_path / "merged")
    assert_rounded_once(
        values_in(mill, tmp_path / "ours", target, base, adapter=adapter, dtype=dtype),
        values_in(mill, tmp_path / "peft", target, merged, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("kind", "target"), [*((kind, "bf16") for kind in LORAS), ("llama", "merged")]
)
def test_checkpoint_targets_hold_the_merge_in_bf16(mill, tmp_path, kind, target):
    base, adapter = mill.source(kind), tmp_path / "adapter"
    options = {"target_modules": ATTENTION, "layers_to_transform": [1]}
    model = tiny_adapter(base, adapter, **(LORAS[kind] if target == "bf16" else options))
    theirs, before = weights_of(save_merged(model, base, tmp_path / "merged")), weights_of(base)
    ours = weights_of(mill.build(tmp_path, target, base, adapter=adapter))
    touched = {name for name in theirs if not torch.equal(theirs[name], before[name])}
    assert {name for name in ours if ours[name].dtype == torch.bfloat16} == touched != set()
    assert_rounded_once(
        {name: tensor.float().numpy() for name, tensor in ours.items()},
        {name: tensor.to(ours[name].dtype).float().numpy() for name, tensor in theirs.items()},
    )


@for_targets()
def test_an_adapter_as_the_source_is_merged_with_the_base_that_it_names(
    mill, tuned, tmp_path, target
):
    adapter = adapter_for(mill, tuned, tmp_path, target)
    named = digests(mill.build(tmp_path / "1", target, mill.source_for(target), adapter=adapter))
    assert digests(mill.build(tmp_path / "2", target, adapter)) == named
    assert (named == digests(mill.clean(target))) == (target in (GRAPH, TOKENIZER))


def test_an_adapter_and_its_base_on_the_hub(mill, tuned, tmp_path, monkeypatch):
    base, adapter, _ = tuned("llama")
    expected = digests(build(tmp_path / "local", PAP, source=base, adapter=adapter))
    adapter, named = shutil.copytree(adapter, tmp_path / "adapter"), "base_model_name_or_path"
    edit_json(adapter / "adapter_config.json", lambda config: config.update({named: "acme/base"}))
    with serving(tmp_path, monkeypatch) as hub:
        commits = [hub.publish("acme/base", base), hub.publish("acme/lora", adapter)]
        output = build(tmp_path, PAP, source="acme/lora")
    assert digests(output) == expected
    provenance = output.with_name(f"{PAP}.provenance.json").read_text()
    assert all(commit in provenance for commit in commits)


ENDS = {
    "resized": {"rows": TOKENS + 32},
    "saved apart": {"rows": TOKENS + 32, "modules_to_save": ["embed_tokens", "lm_head"]},
    "factors on the head": {"rows": TOKENS + 32, "target_modules": ["lm_head"]},
}


@for_targets([PAP, GGUF, NCNN, "bf16"])
@pytest.mark.parametrize("case", ENDS)
def test_a_chat_fine_tune_of_a_tied_model_brings_its_tokens(mill, tmp_path, target, case):
    base, adapter = mill.source("tied"), tmp_path / "adapter"
    model = tiny_adapter(base, adapter, **{"target_modules": ATTENTION, **ENDS[case]})
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    ids = [TOKENS, *range(1, TOKENS, 13)]
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()

    def built(target):
        return mill.build(tmp_path, target, adapter, dtype="f32")

    if target == "bf16":
        assert "<|im_start|>" in (built(target) / "tokenizer.json").read_text()
        logits = load_base(built(target))(torch.tensor([ids])).logits[0].detach().numpy()
        assert np.abs(logits - expected).max() < 0.1  # an end that was left tied is off by over 1
    elif target == NCNN:
        built(NCNN)
        assert b"<|im_start|>" in read_tokens(built(TOKENIZER))[TOKENS].text
        np.testing.assert_allclose(GraphRunner(built(GRAPH)).feed(ids), expected, 0, 1e-3)
    elif target == PAP:
        assert contents_of(built(PAP)).tokens[TOKENS] == b"<|im_start|>"
        np.testing.assert_allclose(Runner(read_decoder(built(PAP))).feed(ids), expected, 0, 1e-3)
    else:
        gguf, pap = contents_of(built(GGUF)), contents_of(built(PAP))
        assert gguf.tokens[TOKENS] == b"<|im_start|>"
        assert ("lm_head" in gguf.weights) == (case != "resized")
        for name, weight in gguf.weights.items():
            np.testing.assert_array_equal(weight.values.load(), pap.weights[name].values.load())


def encoded(folder, target, **settings):
    """Build, and return the labels of the parts that were encoded."""
    job = start(folder, target, **settings)
    parts = plan(job)
    finish(job, parts)
    return [part["label"] for part in parts if part["rule"] != "assemble_files"]


def factors_for(module, base, folder, seed):
    rows, cols = weights_of(base)[f"{module}.weight"].shape
    generator, stem = torch.Generator().manual_seed(seed), f"base_model.model.{module}"
    shapes = {f"{stem}.lora_A.weight": (2, cols), f"{stem}.lora_B.weight": (rows, 2)}
    folder.mkdir()
    factors = {name: torch.randn(shape, generator=generator) / 9 for name, shape in shapes.items()}
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    return folder


@for_targets()
def test_a_new_adapter_encodes_only_the_part_that_it_touches(mill, tmp_path, target):
    base, settings = mill.source_for(target), mill.settings(target)
    if target == "bf16":
        base = tmp_path / "sharded"
        load_base(mill.source("llama")).save_pretrained(base, max_shard_size="100KB")
    module = {
        WHISPER: "model.decoder.layers.1.fc1",
        "experts": "model.layers.1.mlp.experts.10.up_proj",
    }.get(target, "model.layers.1.mlp.up_proj")
    first, second = (factors_for(module, base, tmp_path / f"lora{n}", n) for n in (1, 2))

    def parts(**more):
        return encoded(tmp_path, target, source=base, **settings, **more)

    expected = 0 if target in (GRAPH, TOKENIZER) else 1
    assert len(parts()) > expected
    touched = parts(adapter=first)
    assert len(touched) == expected
    assert parts(adapter=second) == touched
    assert parts(adapter=shutil.copytree(first, tmp_path / "copy")) == []
    # A shard of unchanged tensors is copied from the source again; the cache holds no part of it.
    assert parts() == (touched if target in ("bf16", "merged") else [])
    edit_json(first / "adapter_config.json", lambda config: config.update(lora_alpha=3))
    assert parts(adapter=first) == touched


@for_targets([PAP, GGUF, GRAPH, NCNN, WHISPER, "bf16", "merged", "experts"])
def test_what_cannot_be_merged_is_refused_by_name(mill, tuned, tmp_path, target):
    adapter = shutil.copytree(tuned(mill.kind_for(target))[1], tmp_path / "dora")
    edit_json(adapter / "adapter_config.json", lambda config: config.update(use_dora=True))
    assert "DoRA" in mill.refusal(target, mill.source_for(target), adapter=adapter)


def test_an_adapter_of_another_model_is_refused(mill, tuned, tmp_path):
    source = tiny_model("llama", tmp_path / "wider", hidden_size=96)
    message = mill.refusal(PAP, source, adapter=tuned("llama")[1])
    assert "lm_head.weight is [320, 64]" in message and "was trained on" in message
