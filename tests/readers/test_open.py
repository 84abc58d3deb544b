"""Which files of a folder make the checkpoint."""

import json
import os

import pytest
import torch
from checkpoint_forms import edit_json, opened, save_shards
from safetensors.torch import save_file

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.hub.client import is_hub_id

STATE = {f"layers.{n}.weight": torch.full((2, 2), float(n)) for n in range(6)}
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    (tmp_path / "config.json").write_text('{"layer": 4}')
    return save_shards(STATE, tmp_path, SHARDS)


def place(folder, name, shard):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({name: shard}))


def test_shards_companions_and_watched_files(sharded):
    kept = ["LICENSE", "chat_template.jinja", "modeling_acme.py", "tokenizer.json"]
    for name in [*kept, "README.md", "train.py", "trainer_state.json", "stale.safetensors"]:
        (sharded / name).write_text("raise SystemExit")
    checkpoint = opened(sharded)
    assert {n: t.load().tolist() for n, t in checkpoint.tensors.items()} == {
        name: tensor.tolist() for name, tensor in STATE.items()
    }
    assert checkpoint.config == {"layer": 4}
    assert checkpoint.shard_sizes == {name: (sharded / name).stat().st_size for name in SHARDS}
    assert set(checkpoint.companions) == {*kept, "config.json", INDEX}
    looked_at = {sharded / name for name in [*checkpoint.companions, *SHARDS]}
    assert set(checkpoint.watched) == {sharded, *looked_at}


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["model.safetensors", "consolidated.safetensors", "pytorch_model.bin"], 0),
        (["quant_model_weight_w8a8.safetensors", "quarot.safetensors"], 0),
        (["quant_model_weights.safetensors", "quarot.safetensors"], 0),
        (["optimizer.pt", "training_args.bin", "rng_state_0.pth", "best.ckpt"], 3),
        (["weights.safetensors", "._weights.safetensors", "weights.pt"], 0),
        (["model.pt", "ema.pt"], 0),
    ],
)
def test_which_file_holds_the_weights(tmp_path, files, chosen):
    for name in files:
        (save_file if name.endswith(".safetensors") else torch.save)(STATE, tmp_path / name)
    assert list(opened(tmp_path).shards) == [files[chosen]]


def test_a_file_is_read_with_the_config_beside_it(sharded):
    save_file({"other": torch.ones(1)}, sharded / "other.safetensors")
    checkpoint = opened(sharded / "other.safetensors")
    assert (list(checkpoint.tensors), checkpoint.config) == (["other"], {"layer": 4})
    assert INDEX not in checkpoint.companions


def test_one_file_saved_over_shards_outranks_their_index(sharded):
    save_file({"new": torch.ones(1)}, sharded / "model.safetensors")
    assert list(opened(sharded).tensors) == ["new"]
    place(sharded, "new", "model.safetensors")
    assert opened(sharded).tensors.keys() == {"new", *STATE}


def test_a_pap_file_and_a_folder_of_experts_open_without_tensors(tmp_path):
    for name in ("model.pap", "layer00_expert000.safetensors", "_split_meta.json"):
        (tmp_path / name).touch()
    assert opened(tmp_path / "model.pap").pap == tmp_path / "model.pap"
    assert not opened(tmp_path).tensors
    assert tmp_path in opened(tmp_path).watched


def test_unwanted_shards_may_be_absent(sharded):
    def wanted(config, names):
        assert set(names) == set(STATE)
        return [f"layers.{config['layer']}.weight"]

    needed = read_json(sharded / INDEX)["weight_map"]["layers.4.weight"]
    for shard in set(SHARDS) - {needed}:
        (sharded / shard).unlink()
    checkpoint = opened(sharded, wanted=wanted)
    assert list(checkpoint.shards) == [needed]
    assert "layers.4.weight" in checkpoint.tensors


def test_the_index_picks_between_copies_and_loses_no_tensor(sharded):
    extra = {name: -tensor for name, tensor in STATE.items()} | {"unlisted": torch.ones(1)}
    save_file(extra, sharded / "mtp.safetensors")
    place(sharded, "layers.1.weight", "mtp.safetensors")
    checkpoint = opened(sharded)
    assert [checkpoint.tensors[f"layers.{n}.weight"].load()[0, 0] for n in (1, 2)] == [-1, 2]
    assert set(checkpoint.shards["mtp.safetensors"]) == {"layers.1.weight", "unlisted"}
    assert len(checkpoint.shadowing) == 2


def test_all_faults_are_reported_together(sharded):
    (sharded / SHARDS[0]).unlink()
    (sharded / SHARDS[1]).write_text("version https://git-lfs.github.com/spec/v1\n")
    place(sharded, "ghost", SHARDS[2])
    (sharded / "config.json").write_text("{")
    with pytest.raises(WeightmillError) as caught:
        opened(sharded)
    for words in (f"{SHARDS[0]} is missing", "git lfs pull", "ghost is missing", "not valid JSON"):
        assert words in str(caught.value)


@pytest.mark.parametrize("shard", ["../x.safetensors", "/x.safetensors", "a/../../x", "..\\x", ""])
def test_an_index_may_not_point_outside(sharded, shard):
    place(sharded, "layers.1.weight", shard)
    with pytest.raises(WeightmillError, match=r"entry layers\.1\.weight points outside"):
        opened(sharded)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "holds no weights.*It holds nothing"),
        (["config.json", "model.onnx"], "holds no weights.*model.onnx"),
        (SHARDS, "but not their index"),
        (["a.safetensors", "b.safetensors"], "several weight files.*a.safetensors, b.safetensors"),
    ],
)
def test_a_folder_without_one_model_is_refused(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(WeightmillError, match=message):
        opened(tmp_path)


def test_a_mistyped_folder_gets_a_suggestion(tmp_path):
    (tmp_path / "my-model").mkdir()
    with pytest.raises(WeightmillError, match=r"no folder or file .* Did you mean .*/my-model\?"):
        opened(tmp_path / "my-modle")


def test_a_pipe_and_a_dangling_link_are_refused(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    (tmp_path / "model.safetensors").symlink_to("gone")
    with pytest.raises(WeightmillError, match=r"not a regular file(.|\n)*a file that is gone"):
        opened(tmp_path)


def test_json_limits(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"a":' * 63 + "{}" + "}" * 63)
    assert read_json(path) == json.loads(path.read_text())
    for depth in (64, 100_000):
        path.write_text('{"a":' * depth + "{}" + "}" * depth)
        with pytest.raises(WeightmillError, match="limit of 64 levels"):
            read_json(path)
    os.truncate(path, 257 << 20)
    with pytest.raises(WeightmillError, match="32 MiB"):
        read_json(path)


def test_the_form_of_a_hub_id():
    assert all(map(is_hub_id, ["gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"]))
    assert not any(
        map(is_hub_id, ["/a/b", "./a", "a/b/c", "a b", "a/", "out/model.pap", "~/a", ""])
    )
