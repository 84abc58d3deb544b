"""Each way of saving a checkpoint gives the bytes of its clean form."""

import codecs
import json
import os
import shutil
from functools import partial

import pytest
import torch
from adapters import load_base
from checkpoint_forms import (
    edit_header,
    edit_json,
    in_one_storage,
    save_shards,
    strided,
    weights_of,
    with_weights,
    without_weights,
)
from fp8_models import files_of, signatures
from input_forms import DECODERS, GGUF, PAP, SCALINGS, TOKENIZER, WITH_TOKENS, digests, for_targets
from safetensors.torch import save_file

NUMBERED = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]


def sharded(clean, folder):
    return save_shards(weights_of(clean), without_weights(clean, folder), NUMBERED)


def oddly_named_shards(clean, folder):
    state = weights_of(clean)
    save_shards(state, without_weights(clean, folder), ["mtp.safetensors", "weights b.safetensors"])
    save_file({name: -tensor for name, tensor in state.items()}, folder / NUMBERED[0])  # not listed
    return folder


def sharded_pickles(clean, folder):
    shards = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    index = "pytorch_model.bin.index.json"
    return save_shards(weights_of(clean), without_weights(clean, folder), shards, index, torch.save)


def reversed_in_the_file(clean, folder):
    header, data = {}, b""
    for name, tensor in sorted(weights_of(clean).items(), reverse=True):
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    path = without_weights(clean, folder) / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


def pickled(clean, folder, name="pytorch_model.bin", change=dict, **options):
    torch.save(change(weights_of(clean)), without_weights(clean, folder) / name, **options)
    return folder


def wrapped(key, prefix):
    return lambda state: {key: {prefix + name: tensor for name, tensor in state.items()}, "step": 9}


def a_file_as_the_source(clean, folder):
    torch.save({"other": torch.ones(1)}, pickled(clean, folder, "best.pt") / "last.pt")
    return folder / "best.pt"


def beside_a_trainers_files(clean, folder):
    shutil.copytree(clean, folder)
    torch.save({n: -t for n, t in weights_of(clean).items()}, folder / "pytorch_model.bin")
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / "optimizer.pt")
    torch.save(torch.nn.Identity(), folder / "training_args.bin")  # an object, as the real one is
    return folder


def as_mlx_writes_it(clean, folder):
    path = shutil.copytree(clean, folder) / "model.safetensors"
    edit_header(path, lambda header: header.update(__metadata__=None))
    return folder


def at_an_odd_path(clean, folder):
    name = '~my "model\'s" {v2} $HOME `id` ; 模型 модель'
    return f"{shutil.copytree(clean, folder / name)}/"


def linked_as_in_the_hubs_cache(clean, folder):
    (folder / "blobs").mkdir(parents=True)
    (snapshot := folder / "snapshots" / "0a1b").mkdir(parents=True)
    for number, path in enumerate(clean.iterdir()):
        shutil.copyfile(path, folder / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    (folder / "latest").symlink_to(snapshot)
    return folder / "latest"


def read_only(clean, folder):
    for path in shutil.copytree(clean, folder).iterdir():
        path.chmod(0o444)
    folder.chmod(0o555)
    return folder


def with_byte_order_marks_and_crlf(clean, folder):
    for path in sharded(clean, folder).glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    return folder


# output/bf16 keeps a source's shard names, so for these only its tensors can be the same.
RESHARDED = {
    form.__name__: form
    for form in (sharded, oddly_named_shards, sharded_pickles, with_byte_order_marks_and_crlf)
}
FORMS = {
    **RESHARDED,
    "pickle": pickled,
    "legacy_pickle": partial(pickled, _use_new_zipfile_serialization=False),
    "state_dict_wrapper": partial(pickled, name="ckpt.pt", change=wrapped("state_dict", "module.")),
    "model_wrapper": partial(pickled, name="ckpt.pt", change=wrapped("model", "_orig_mod.")),
    "shared_storage": partial(pickled, change=in_one_storage),
    "strided": partial(pickled, change=strided),
    **{
        form.__name__: form
        for form in (
            *(reversed_in_the_file, a_file_as_the_source, beside_a_trainers_files),
            *(as_mlx_writes_it, at_an_odd_path, linked_as_in_the_hubs_cache, read_only),
        )
    },
}


def state_of(folder):
    return files_of(folder), [os.stat(path).st_mtime_ns for path in sorted(folder.rglob("*"))]


@for_targets()
@pytest.mark.parametrize("form", FORMS)
def test_containers_and_paths(mill, tmp_path, target, form):
    source = FORMS[form](mill.source_for(target), tmp_path / "source")
    before = state_of(tmp_path / "source")
    output, clean = mill.build(tmp_path, target, source), mill.clean(target)
    assert state_of(tmp_path / "source") == before
    if target == "bf16" and form in RESHARDED:
        assert signatures(weights_of(output)) == signatures(weights_of(clean))
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            # As transformers reads them: a byte-order mark is an error.
            assert json.loads((output / name).read_text()) == json.loads((clean / name).read_text())
    else:
        assert digests(output) == digests(clean)


def assert_same_as_clean(mill, folder, target, source, kind=None):
    assert digests(mill.build(folder, target, source)) == digests(mill.clean(target, kind))


@for_targets([*DECODERS, TOKENIZER, "experts"])
def test_rotary_buffers_are_ignored(mill, tmp_path, target):
    clean = mill.source_for(target)
    buffers = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.rand(8) for n in (0, 1)}
    source = with_weights(clean, tmp_path / "source", weights_of(clean) | buffers)
    assert_same_as_clean(mill, tmp_path, target, source)


@for_targets([*DECODERS, TOKENIZER])
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_with_its_masks_and_either_prefix(mill, tmp_path, target, prefix):
    clean = mill.source("gpt2")
    state = {name.removeprefix("transformer."): t for name, t in weights_of(clean).items()}
    for layer in (0, 1):
        state[f"h.{layer}.attn.bias"] = torch.ones(1, 1, 256, 256, dtype=torch.bool).tril()
        state[f"h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
    source = with_weights(clean, tmp_path / "source", {prefix + n: t for n, t in state.items()})
    assert_same_as_clean(mill, tmp_path, target, source, "gpt2")


@for_targets(DECODERS)
@pytest.mark.parametrize("kind", SCALINGS)
def test_the_config_of_transformers_4_or_5(mill, tmp_path, target, kind):
    def built(name, **fields):
        def respell(config):
            del config["rope_parameters"], config["dtype"]
            config.update(fields)

        edit_json(mill.copy_for(target, tmp_path / name) / "config.json", respell)
        return digests(mill.build(tmp_path / name, target, tmp_path / name / "source"))

    scaling, theta = SCALINGS[kind], {"rope_theta": 500000.0}
    new = built("5", dtype="float32", rope_parameters={"rope_type": kind, **scaling, **theta})
    for key in ("type", "rope_type"):
        old = {key: kind, **scaling} if scaling else None
        assert built(key, torch_dtype="float32", rope_scaling=old, **theta) == new
    assert new != digests(mill.clean(target))


@for_targets([*DECODERS, TOKENIZER, "experts"])
def test_null_optional_fields(mill, tmp_path, target):
    optional = ["rope_scaling", "sliding_window", "pad_token_id", "quantization_config", "dtype"]
    optional += ["attention_bias", "mlp_bias", "num_nextn_predict_layers", "auto_map"]
    optional += ["mlp_only_layers"] if target == "experts" else ["head_dim"]
    source = mill.copy_for(target, tmp_path)
    edit_json(source / "config.json", lambda config: config.update(dict.fromkeys(optional)))
    assert_same_as_clean(mill, tmp_path, target, source)


def split_stacks(state):
    """Each expert's gate, up and down on their own, from transformers' fused parameters."""
    apart = {}
    for name, tensor in state.items():
        block, _, last = name.rpartition(".")
        if not block.endswith(".experts"):
            apart[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for part, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
            apart |= {f"{block}.{e}.{part}.weight": m.clone() for e, m in enumerate(stack)}
    return apart


def stack_by_projection(state):
    stacked = {}
    for name, tensor in state.items():
        if name.endswith(".experts.gate_up_proj"):
            for part, half in zip(["gate", "up"], tensor.chunk(2, dim=1), strict=True):
                stacked[name.replace("gate_up", part)] = half.contiguous()
        else:
            stacked[name] = tensor
    return stacked


@for_targets([PAP, GGUF, "experts"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "granitemoe"])
@pytest.mark.parametrize("form", [split_stacks, stack_by_projection, dict])
def test_experts_separate_stacked_or_fused(mill, tmp_path, target, kind, form):
    clean = mill.source(kind)
    fused = load_base(clean).state_dict()
    assert any(name.endswith(".experts.gate_up_proj") for name in fused)
    source = with_weights(clean, tmp_path / "source", form(fused))
    assert_same_as_clean(mill, tmp_path, target, source, kind)


@for_targets(WITH_TOKENS)
def test_merges_as_strings_or_pairs(mill, tmp_path, target):
    def join(tokenizer):
        assert isinstance(tokenizer["model"]["merges"][0], list)
        tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]

    source = mill.copy_for(target, tmp_path)
    edit_json(source / "tokenizer.json", join)
    assert_same_as_clean(mill, tmp_path, target, source)


@for_targets([*DECODERS, TOKENIZER])
@pytest.mark.parametrize("form", ["a copy", "shared storage", "the head alone"])
def test_tied_embeddings_with_a_head_in_the_file(mill, tmp_path, target, form):
    clean = mill.source("tied")
    state = weights_of(clean)
    assert "lm_head.weight" not in state
    embedding = state["model.embed_tokens.weight"]
    state["lm_head.weight"] = embedding.clone() if form == "a copy" else embedding
    if form == "the head alone":
        del state["model.embed_tokens.weight"]
    source = pickled(clean, tmp_path / "source", change=lambda _: state)
    assert_same_as_clean(mill, tmp_path, target, source, "tied")
