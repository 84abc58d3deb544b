"""Merged tensors, held to PEFT's float32 merge and to the adapter's own forward pass."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from adapters import load_base, save_merged, tiny_adapter
from checkpoint_forms import edit_json, opened, weights_of, with_weights
from models import tiny_model
from safetensors.torch import load_file, save_file
from whisper_models import tiny_whisper

from weightmill.errors import WeightmillError
from weightmill.sources.lora.adapter import adapted, merge
from weightmill.sources.lora.base import base_of, is_adapter
from weightmill.tensors.recipes.lora import low_rank
from weightmill.tensors.recipes.tensor import Stored, constant

ATTENTION = ["q_proj", "v_proj"]
STACKED = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def base(kind):
        if not (root / kind).exists():
            if kind == "whisper":
                tiny_whisper(root / kind, vocab_size=400)
            elif kind == "tied":
                tiny_model("llama", root / kind, tie_word_embeddings=True)
            else:
                tiny_model(kind, root / kind)
        return root / kind

    return base


@pytest.fixture(scope="module")
def plain(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    tiny_adapter(bases("llama"), folder, target_modules=ATTENTION)
    return folder


def merged(base, adapter):
    base = opened(base)
    return merge(base.tensors, base.config, opened(adapter))


def assert_close(ours, expected):
    assert ours.keys() == expected.keys()
    for name, tensor in ours.items():
        np.testing.assert_allclose(tensor.load(), expected[name], 0, 1e-6, err_msg=name)


CASES = {
    "alpha": ("llama", {"target_modules": "all-linear", "lora_alpha": 13.5}),
    "rslora": ("llama", {"target_modules": ATTENTION, "use_rslora": True, "r": 9}),
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.q_proj": 2, "q_proj": 7, "proj": 3},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40, "(k|v)_proj": 1},
        },
    ),
    "one layer": ("qwen3", {"target_modules": ATTENTION, "layers_to_transform": [1]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
    "modules_to_save": (
        "llama",
        {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]},
    ),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "resized": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "rows": 352}),
    "resized and tied": ("tied", {"target_modules": ATTENTION, "rows": 352}),
    "trained biases": ("qwen2", {"target_modules": ATTENTION, "bias": "all"}),
    "lora_bias": ("qwen2", {"target_modules": ATTENTION, "lora_bias": True}),
    "mixtral": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate", "q_proj"]}),
    "qwen2_moe": (
        "qwen2_moe",
        {"target_modules": "all-linear", "alpha_pattern": {"gate.weight": 20, "down_proj": 3}},
    ),
    "granitemoe": (
        "granitemoe",
        {**STACKED, "target_parameters": ["gate_up_proj", "down_proj", "router.weight"]},
    ),
    "whisper": ("whisper", {"target_modules": [*ATTENTION, "out_proj", "fc1", "conv1", "conv2"]}),
    **{
        init: ("llama", {"target_modules": ATTENTION, "init_lora_weights": init})
        for init in ("gaussian", "orthogonal", "mica", "nora")
    },
}


@pytest.mark.parametrize("case", CASES)
def test_equals_pefts_merge(case, bases, tmp_path):
    kind, options = CASES[case]
    model = tiny_adapter(bases(kind), tmp_path / "adapter", **options)
    expected = weights_of(save_merged(model, bases(kind), tmp_path / "merged"))
    assert_close(merged(bases(kind), tmp_path / "adapter"), expected)


def test_stacked_factors_merge_into_fused_experts(bases, tmp_path):
    base = bases("qwen3_moe")
    model = tiny_adapter(base, tmp_path / "adapter", **STACKED)
    fused = with_weights(base, tmp_path / "fused", load_base(base).state_dict())
    assert_close(merged(fused, tmp_path / "adapter"), model.merge_and_unload().state_dict())


TIED = {
    "embedding": ({"target_modules": ["embed_tokens"]}, False),
    "embedding, resized": ({"target_modules": ["embed_tokens"], "rows": 352}, False),
    "head": ({"target_modules": ["lm_head"]}, False),
    "both": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "both as one": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "saved head": ({"modules_to_save": ["lm_head"]}, False),
    "saved embedding, resized": ({"modules_to_save": ["embed_tokens"], "rows": 352}, False),
    "saved apart": ({"modules_to_save": ["embed_tokens", "lm_head"], "rows": 352}, False),
    "saved as one": ({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, True),
    "resized": ({"rows": 352}, True),
}


@pytest.mark.parametrize("head_in_file", [False, True])
@pytest.mark.parametrize("case", TIED)
def test_a_tied_model_computes_what_was_trained(case, head_in_file, bases, tmp_path):
    options, stays_tied = TIED[case]
    base, adapter = bases("tied"), tmp_path / "adapter"
    model = tiny_adapter(base, adapter, **{"target_modules": ATTENTION, **options})
    if head_in_file:
        state = weights_of(base)
        state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
        base = with_weights(base, tmp_path / "base", state)

    config = adapted(opened(base), opened(adapter)).config
    assert config["tie_word_embeddings"] == stays_tied
    state = {name: torch.tensor(tensor.load()) for name, tensor in merged(base, adapter).items()}
    folder = with_weights(base, tmp_path / "merged", state)
    (folder / "config.json").write_text(json.dumps(config))
    ids = torch.arange(0, config["vocab_size"], 11)[None]
    torch.testing.assert_close(load_base(folder)(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_untying_against_pefts_merge_is_announced(bases, tmp_path, capsys):
    tiny_adapter(bases("tied"), tmp_path, target_modules=["lm_head"])
    adapted(opened(bases("tied")), opened(tmp_path))
    assert "unties" in capsys.readouterr().err


def test_untouched_tensors_stay_the_same_objects(bases, plain):
    base = opened(bases("llama"))
    result = merge(base.tensors, base.config, opened(plain))
    changed = {name for name in result if result[name] is not base.tensors[name]}
    assert changed == {f"model.layers.{n}.self_attn.{m}.weight" for n in (0, 1) for m in ATTENTION}
    assert {(result[name].name, result[name].dtype) for name in changed} == {
        (name, "F32") for name in changed
    }


def test_a_half_precision_base_is_not_rounded_again(bases, tmp_path):
    state = {name: tensor.bfloat16() for name, tensor in weights_of(bases("llama")).items()}
    base = with_weights(bases("llama"), tmp_path / "base", state)
    model = tiny_adapter(base, tmp_path / "adapter", target_modules=ATTENTION)
    name = "model.layers.0.self_attn.q_proj.weight"
    ours, expected = merged(base, tmp_path / "adapter"), model.merge_and_unload().state_dict()
    assert_close({name: ours[name]}, {name: expected[name]})


@pytest.mark.parametrize("strip_from", ["base", "adapter"])
def test_the_transformer_prefix_is_optional(strip_from, bases, tmp_path):
    base, adapter = bases("gpt2"), tmp_path / "adapter"
    tiny_adapter(base, adapter, target_modules=["c_attn", "c_proj"])
    # PEFT goes by the layer's class, so the flag can be wrong and the adapter sound.
    edit_json(adapter / "adapter_config.json", lambda config: config.update(fan_in_fan_out=False))
    expected = {name: tensor.load() for name, tensor in merged(base, adapter).items()}
    if strip_from == "base":
        state = {n.removeprefix("transformer."): t for n, t in weights_of(base).items()}
        base = with_weights(base, tmp_path / "base", state)
        expected = {name.removeprefix("transformer."): value for name, value in expected.items()}
    else:
        state = {n.replace("transformer.", ""): t.clone() for n, t in weights_of(adapter).items()}
        save_file(state, adapter / "adapter_model.safetensors")
    assert_close(merged(base, adapter), expected)


def test_adapter_model_bin(bases, tmp_path):
    model = tiny_adapter(bases("llama"), tmp_path / "safe", target_modules=ATTENTION)
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert list(opened(tmp_path / "pickled").shards) == ["adapter_model.bin"]
    expected = model.merge_and_unload().state_dict()
    assert_close(merged(bases("llama"), tmp_path / "pickled"), expected)


def test_an_adapters_tokenizer_replaces_the_bases(bases, plain, tmp_path):
    base, adapter = opened(bases("llama")), shutil.copytree(plain, tmp_path / "adapter")
    assert adapted(base, opened(adapter)).companions == base.companions
    (adapter / "tokenizer.model").write_bytes(b"pieces")
    companions = adapted(base, opened(adapter)).companions
    assert companions["tokenizer.model"] == adapter / "tokenizer.model"
    assert not {"tokenizer.json", "adapter_config.json"} & companions.keys()


def test_an_adapter_names_its_base(bases, plain, tmp_path):
    def named(base, **more):
        fields = {"base_model_name_or_path": base, **more}
        edit_json(adapter / "adapter_config.json", lambda config: config.update(fields))
        return base_of(opened(adapter))

    adapter, where = (
        shutil.copytree(plain, tmp_path / "adapter"),
        {"revision": "", "pins": tmp_path},
    )
    assert is_adapter(str(adapter), **where)
    assert is_adapter(str(adapter / "adapter_model.safetensors"), **where)
    assert not is_adapter(str(bases("llama")), **where)
    assert base_of(opened(adapter)) == (str(bases("llama")), "main")
    shutil.copytree(bases("llama"), tmp_path / "sibling")
    assert named("sibling") == (str(tmp_path / "sibling"), "main")
    assert named("acme/tiny", revision="v2") == ("acme/tiny", "v2")
    for base in (None, str(tmp_path / "on another machine")):
        with pytest.raises(WeightmillError, match="source=BASE adapter="):
            named(base)


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("use_dora", True, "DoRA"),
        ("peft_type", "IA3", "IA3"),
        ("peft_type", "ADALORA", "ADALORA"),
        ("init_lora_weights", "pissa_niter_4", "pissa_niter_4"),
        ("init_lora_weights", "loftq", "loftq"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("alora_invocation_tokens", [5], "activated LoRA"),
        ("trainable_token_indices", [3], "trainable_token_indices, and lacks"),
        ("use_next_years_variant", True, "use_next_years_variant"),
        ("r", 5, "the rank 5"),
        ("r", 0, "r must be a positive integer"),
        ("lora_alpha", "16", "lora_alpha must be a number"),
        ("lora_alpha", float("nan"), "lora_alpha must be a number"),
        ("rank_pattern", {"(": 4}, "rank_pattern must be"),
        ("modules_to_save", "lm_head", "modules_to_save must be"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(field, value, named, bases, plain, tmp_path):
    adapter = shutil.copytree(plain, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", lambda config: config.update({field: value}))
    with pytest.raises(WeightmillError, match=named):
        merged(bases("llama"), adapter)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda state: state.pop(f"{Q}.lora_B.weight"), "lacks the lora_B of .*0.self_attn.q_proj"),
        (lambda state: state.clear(), "nothing to merge"),
        ({f"{Q}.lora_A.weight": (0,), f"{Q}.lora_B.weight": (0,)}, "empty factors.*ZeRO-3"),
        ({f"{Q}.lora_magnitude_vector": (64,)}, "lora_magnitude_vector"),
        ({f"{Q}.lora_A.weight": (4, 32)}, r"q_proj.weight, \[4, 32\]"),
        ({"base_model.model.score.weight": (2, 64)}, "score.weight, which the source lacks"),
        ({"base_model.model.model.norm.weight": (32,)}, r"norm.weight is \[32\]"),
    ],
)
def test_a_tensor_that_fits_nowhere_is_refused(edit, named, bases, plain, tmp_path):
    adapter = shutil.copytree(plain, tmp_path / "adapter")
    state = load_file(plain / "adapter_model.safetensors")
    if callable(edit):
        edit(state)
    else:
        state |= {name: torch.ones(shape) for name, shape in edit.items()}
    save_file(state, adapter / "adapter_model.safetensors")
    with pytest.raises(WeightmillError, match=named):
        merged(bases("llama"), adapter)


def test_a_model_is_no_adapter(bases):
    with pytest.raises(WeightmillError, match="not a PEFT adapter"):
        merged(bases("llama"), bases("llama"))


def test_windows_agree_with_the_whole():
    rng = np.random.default_rng(0)
    shapes = [(37, 53), (37, 5), (5, 53)]
    tensor = low_rank(*(constant("w", rng.standard_normal(s, np.float32)) for s in shapes), 1.7)
    window = tensor.read(range(3, 30), range(11, 40))
    assert window.tobytes() == tensor.load()[3:30, 11:40].tobytes()


def test_memory_is_bounded(tmp_path):
    shape, path = (16384, 4096), tmp_path / "sparse"
    with open(path, "wb") as file:
        file.truncate(shape[0] * shape[1] * 2)
    shapes = [shape, (shape[0], 2), (2, shape[1])]
    tensor = low_rank(*(Stored("w", "BF16", s, str(path), 0) for s in shapes), 2.0)
    tracemalloc.start()
    try:
        assert sum(chunk.nbytes for chunk in tensor.chunks()) == 256 << 20
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
