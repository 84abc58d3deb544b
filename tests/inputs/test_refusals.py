"""Each refusal names its cause, comes from the first job, and leaves the last output alone."""

import os

import pytest
import torch
from checkpoint_forms import (
    edit_header,
    edit_json,
    save_shards,
    weights_of,
    with_weights,
    without_weights,
)
from input_forms import (
    DECODERS,
    EVERY_TARGET,
    GGUF,
    GRAPH,
    NCNN,
    PAP,
    TOKENIZER,
    WHISPER,
    WITH_TOKENS,
    for_targets,
)
from mock_hub import serving
from safetensors.torch import save_file

SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
INDEX = "model.safetensors.index.json"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"
WHOLE_MODELS = [*DECODERS, WHISPER]
WITH_WEIGHTS = [target for target in EVERY_TARGET if target != TOKENIZER]


def victim(target):
    """A matrix that the target holds."""
    return {
        WHISPER: "model.decoder.layers.1.fc1.weight",
        "experts": "model.layers.1.mlp.experts.10.up_proj.weight",
    }.get(target, "model.layers.1.mlp.up_proj.weight")


def assert_names(message, *causes):
    assert [cause for cause in causes if cause not in message] == [], message


@pytest.fixture
def sharded(mill, tmp_path, target):
    clean = mill.source_for(target)
    return save_shards(weights_of(clean), without_weights(clean, tmp_path / "source"), SHARDS)


@pytest.fixture
def altered(mill, tmp_path, target):
    """Saves the target's source with these tensors set. None removes one."""

    def altered(changes):
        clean = mill.source_for(target)
        state = {n: t for n, t in (weights_of(clean) | changes).items() if t is not None}
        return with_weights(clean, tmp_path / "source", state)

    return altered


def truncate(path):
    os.truncate(path, path.stat().st_size - 1000)


def shift_last_tensor(path, by):
    def shift(header):
        header.pop("__metadata__", None)
        entry = max(header.values(), key=lambda entry: entry["data_offsets"])
        entry["data_offsets"] = [offset + by for offset in entry["data_offsets"]]

    edit_header(path, shift)


def declare_a_huge_header(path):
    path.write_bytes((100_000_001).to_bytes(8, "little") + b"{")
    os.truncate(path, 200_000_000)


DAMAGE = {
    "pointer": (lambda path: path.write_text(POINTER), ["Git LFS pointer", "git lfs pull"]),
    "truncated": (truncate, ["truncated", "Download or copy it again"]),
    "missing": (os.remove, ["is missing", "Download or copy it again"]),
    "overlap": (lambda path: shift_last_tensor(path, -4), ["offsets of ", "overlap"]),
    "out of range": (lambda path: shift_last_tensor(path, 4), ["offsets of ", "out of range"]),
    "huge header": (declare_a_huge_header, ["limit of 100 MB"]),
}


@for_targets()
@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_shard(mill, sharded, target, fault):
    damage, causes = DAMAGE[fault]
    damage(sharded / SHARDS[1])
    assert_names(mill.refusal(target, sharded), SHARDS[1], *causes)


@for_targets([*WITH_TOKENS, "bf16"])
def test_a_tokenizer_that_is_a_pointer(mill, sharded, target):
    (sharded / "tokenizer.json").write_text(POINTER)
    assert_names(mill.refusal(target, sharded), "tokenizer.json is a Git LFS pointer")


@for_targets()
def test_an_index_entry_that_points_outside(mill, sharded, target):
    entry = {victim(target): "../elsewhere.safetensors"}
    save_file({victim(target): torch.ones(1)}, sharded.parent / "elsewhere.safetensors")
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update(entry))
    assert_names(mill.refusal(target, sharded), victim(target), "../elsewhere", "outside")


@for_targets()
def test_a_pickle_that_runs_code(mill, tmp_path, target):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    clean = mill.source_for(target)
    source = without_weights(clean, tmp_path / "source")
    torch.save({**weights_of(clean), "extra": Trap()}, source / "pytorch_model.bin")
    assert_names(mill.refusal(target, source), "pytorch_model.bin", "would run code", "mkdir")
    assert not (tmp_path / "sprung").exists()


def add_a_token_beyond_the_rows(source):
    def add(tokenizer):
        token = {**tokenizer["added_tokens"][0], "id": 320, "content": "<|im_start|>"}
        tokenizer["added_tokens"].append(token)

    edit_json(source / "tokenizer.json", add)


@for_targets(WITH_TOKENS)
def test_a_token_beyond_the_embedding(mill, sharded, target):
    add_a_token_beyond_the_rows(sharded)
    assert_names(mill.refusal(target, sharded), "<|im_start|>", "320")


@for_targets([*WHOLE_MODELS, "experts"])
def test_a_missing_tensor(mill, altered, target):
    assert_names(mill.refusal(target, altered({victim(target): None})), victim(target))


@for_targets([*WHOLE_MODELS, "experts"])
def test_a_wrong_shape(mill, altered, target):
    source = altered({victim(target): torch.ones(32, 128)})
    assert_names(mill.refusal(target, source), victim(target), "32, 128")


@for_targets([*WHOLE_MODELS, "experts"])
def test_a_tensor_that_no_rule_accounts_for(mill, altered, target):
    name = victim(target).replace(".weight", ".gain")
    assert_names(mill.refusal(target, altered({name: torch.ones(64)})), name)


def with_one_value(mill, altered, target, value):
    weight = weights_of(mill.source_for(target))[victim(target)].clone()
    weight[5, 7] = value
    return altered({victim(target): weight})


ENCODINGS = [
    *((target, dtype) for target in (PAP, GGUF, WHISPER) for dtype in ("f32", "f16", "q8")),
    *[(GGUF, "bf16"), (GGUF, "q4_0"), (NCNN, "f32"), ("experts", "f16")],
]


@pytest.mark.parametrize(("target", "dtype"), ENCODINGS)
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "nan"), (-torch.inf, "infinit")])
def test_a_weight_that_is_not_finite(mill, altered, target, dtype, value, word):
    source = with_one_value(mill, altered, target, value)
    message = mill.refusal(target, source, dtype=dtype, while_encoding=True)
    assert_names(message.lower(), victim(target), word)


@for_targets([PAP, GGUF, WHISPER])
def test_a_value_that_overflows_f16(mill, altered, tmp_path, target):
    source = with_one_value(mill, altered, target, 70_000.0)
    assert_names(mill.refusal(target, source, while_encoding=True), victim(target), "f32")
    assert mill.build(tmp_path, target, source, dtype="f32").exists()


@for_targets(DECODERS)
def test_an_unsupported_architecture(mill, sharded, target):
    edit_json(sharded / "config.json", lambda config: config.update(model_type="mamba"))
    assert_names(mill.refusal(target, sharded), "mamba", "llama", "qwen3_moe", "gpt2")


QUANTISED = {
    "GPTQ": ({"quant_method": "gptq", "bits": 4}, "qweight", torch.int32),
    "AWQ": ({"quant_method": "awq", "bits": 4}, "qweight", torch.int32),
    "bitsandbytes": ({"quant_method": "bitsandbytes"}, "weight.absmax", torch.uint8),
}


@for_targets(WITH_WEIGHTS)
@pytest.mark.parametrize("method", QUANTISED)
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "undeclared"])
def test_quantised_weights(mill, altered, target, method, declared):
    scheme, suffix, dtype = QUANTISED[method]
    packed = victim(target).replace("weight", suffix)
    source = altered({victim(target): None, packed: torch.ones(8, 64, dtype=dtype)})
    if declared:
        edit_json(source / "config.json", lambda config: config.update(quantization_config=scheme))
    assert_names(mill.refusal(target, source), method, packed.rpartition(".")[0])


@pytest.mark.parametrize(
    ("kind", "target", "offered"),
    [
        *(("whisper", target, {WHISPER}) for target in (*DECODERS, "experts")),
        *(("llama", target, {*DECODERS, "mlx"}) for target in (WHISPER, "experts", "merged")),
        *(
            ("qwen3_moe", target, {PAP, GGUF, "experts", "mlx"})
            for target in (GRAPH, NCNN, WHISPER)
        ),
    ],
)
def test_a_target_that_makes_no_sense(mill, kind, target, offered):
    message = mill.refusal(target, mill.source(kind), mtp_prefix=None)
    listed = message.rpartition("This source can give: ")[2].removesuffix(".").split(", ")
    assert set(listed) == offered | {TOKENIZER, "bf16", "vllm"}, message


@for_targets()
def test_a_hub_id_or_a_folder_that_is_not_there(mill, tmp_path, monkeypatch, target):
    source = mill.copy_for(target, tmp_path)
    message = mill.refusal(target, tmp_path / "suorce")
    assert_names(message, "no folder", f"Did you mean {source}?")
    with serving(tmp_path, monkeypatch) as hub:
        assert_names(mill.refusal(target, "acme/absent"), "acme/absent is unknown")
        hub.publish("acme/closed", source)
        hub.gated.add("acme/closed")
        assert_names(mill.refusal(target, "acme/closed"), "acme/closed is gated", "HF_TOKEN")
        hub.down = True
        assert_names(mill.refusal(target, "acme/absent"), "acme/absent", "hub is unreachable")


@for_targets()
def test_all_damaged_shards_are_reported_together(mill, sharded, target):
    faults = ["pointer", "truncated", "missing"]
    for shard, fault in zip(SHARDS, faults, strict=True):
        DAMAGE[fault][0](sharded / shard)
    assert_names(mill.refusal(target, sharded), "3 problems", *SHARDS)


@for_targets(DECODERS)
def test_tensors_and_tokenizer_are_reported_together(mill, altered, target):
    changes = {
        "model.layers.0.self_attn.k_proj.weight": None,
        "model.layers.1.mlp.down_proj.weight": torch.ones(3, 3),
        "probe.weight": torch.ones(1, 64),
    }
    source = altered(changes)
    add_a_token_beyond_the_rows(source)
    assert_names(mill.refusal(target, source), "4 problems", *changes, "<|im_start|>")


@for_targets(DECODERS)
def test_a_shard_and_the_tokenizer_are_reported_together(mill, sharded, target):
    truncate(sharded / SHARDS[0])
    add_a_token_beyond_the_rows(sharded)
    assert_names(mill.refusal(target, sharded), "2 problems", SHARDS[0], "<|im_start|>")


@for_targets(DECODERS)
def test_a_shard_the_config_and_the_tokenizer_are_reported_together(mill, sharded, target):
    (sharded / SHARDS[2]).unlink()
    wrong = {"hidden_act": "squared_relu", "rope_scaling": {"type": "spiral", "factor": 4}}
    edit_json(sharded / "config.json", lambda config: config.update(wrong))
    add_a_token_beyond_the_rows(sharded)
    message = mill.refusal(target, sharded)
    assert_names(message, SHARDS[2], "squared_relu", "spiral", "<|im_start|>")
