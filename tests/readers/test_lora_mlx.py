"""Adapters that mlx-lm trains, held to its own fusing."""

import json

import numpy as np
import pytest
from checkpoint_forms import edit_json, with_weights
from models import tiny_model
from support import build, settings_for

from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources

mlx_lm = pytest.importorskip("mlx_lm", reason="mlx-lm has no build for this platform")


def loaded(folder):
    return mlx_lm.utils.load_model(folder)[0]


def train(base, folder, keys=None):
    """Save what mlx_lm.lora saves, and return the weights that mlx_lm.fuse makes of it."""
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_unflatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, parameters = loaded(base), {"rank": 4, "scale": 2.5, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 1, parameters | ({"keys": keys} if keys else {}))
    mx.random.seed(0)
    trained = tree_flatten(model.trainable_parameters())
    trained = {name: 0.1 * mx.random.normal(value.shape) for name, value in trained}
    model.update(tree_unflatten(list(trained.items())))
    folder.mkdir()
    for name in ("adapters", "0000100_adapters"):
        mx.save_safetensors(str(folder / f"{name}.safetensors"), trained)
    config = {"model": str(base), "fine_tune_type": "lora", "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"num_layers": 1}))
    fused = [(name, each.fuse()) for name, each in model.named_modules() if hasattr(each, "fuse")]
    model.update_modules(tree_unflatten(fused))
    return dict(tree_flatten(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "fields", "keys"),
    [
        ("llama", {}, None),
        ("llama", {}, ["self_attn.o_proj", "model.embed_tokens", "lm_head"]),
        ("llama", {"tie_word_embeddings": True}, ["self_attn.o_proj", "model.embed_tokens"]),
        ("mixtral", {}, None),
        ("qwen3_moe", {}, None),
        ("granitemoe", {}, None),
    ],
)
def test_equals_mlx_lms_fuse(kind, fields, keys, tmp_path):
    import torch
    from mlx.utils import tree_flatten

    base = tmp_path / "base"
    tiny_model(kind, base, **fields)
    # mlx-lm wants these spelled as transformers 4 did.
    edit_json(base / "config.json", lambda c: c.update(rope_theta=1e4))
    edit_json(
        base / "config.json", lambda c: c.setdefault("num_experts", c.get("num_local_experts"))
    )
    expected = train(base, tmp_path / "adapters", keys)
    sources = Sources(settings_for(tmp_path, source=tmp_path / "adapters"))
    state = {n: torch.tensor(t.load()) for n, t in sources.weights(sources.source).items()}
    ours = dict(tree_flatten(loaded(with_weights(base, tmp_path / "ours", state)).parameters()))
    assert ours.keys() == expected.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-6, err_msg=name)


def test_experts_that_mlx_has_stacked(tmp_path):
    import mlx.core as mx
    from mlx.utils import tree_flatten

    base = tmp_path / "base"
    tiny_model("mixtral", base)
    mx.eval(state := dict(tree_flatten(loaded(base).parameters())))
    mx.save_safetensors(str(base / "model.safetensors"), state)
    expected = train(base, tmp_path / "adapters")
    sources = Sources(settings_for(tmp_path, source=tmp_path / "adapters"))
    ours = sources.weights(sources.source)
    for name in [name for name in expected if name.endswith("switch_mlp.gate_proj.weight")]:
        gate, up, down = (expected.pop(name.replace("gate", w)) for w in ("gate", "up", "down"))
        experts = name.replace("switch_mlp.gate_proj.weight", "experts")
        expected[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        expected[f"{experts}.down_proj"] = down
    assert ours.keys() == expected.keys()
    for name, tensor in ours.items():
        np.testing.assert_allclose(tensor.load(), expected[name], rtol=0, atol=1e-6, err_msg=name)


def test_one_of_its_files_can_be_named_and_its_variants_are_refused(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapters"
    tiny_model("llama", base)
    train(base, adapter)
    whole = build(tmp_path, "model.gguf", source=base, adapter=adapter).read_bytes()
    numbered = adapter / "0000100_adapters.safetensors"
    assert build(tmp_path, "model.gguf", source=numbered).read_bytes() == whole
    assert build(tmp_path, "model.gguf", source=base).read_bytes() != whole
    for kind in ("dora", "full"):
        edit_json(adapter / "adapter_config.json", lambda c, k=kind: c.update(fine_tune_type=k))
        with pytest.raises(WeightmillError, match=rf"MLX .*{kind}.*mlx_lm\.fuse"):
            build(tmp_path, "model.gguf", source=adapter)
