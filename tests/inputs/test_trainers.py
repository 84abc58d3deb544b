"""What trainers leave behind gives the bytes of the clean form."""

import copy
import shutil

import numpy as np
import pytest
import torch
from adapters import load_base, save_merged, tiny_adapter
from checkpoint_forms import (
    edit_json,
    opened,
    save_shards,
    weights_of,
    with_weights,
    without_weights,
)
from input_forms import GGUF, digests
from models import CONFIGS, tiny_model
from peft import LoraConfig
from safetensors.torch import save_file
from support import build, settings_for
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources

VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
LORA = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}


def weights(tmp_path, **settings):
    sources = Sources(settings_for(tmp_path, **settings))
    return {name: each.load() for name, each in sources.weights(sources.source).items()}


def assert_same(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)


def renamed(state, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in state.items()}


def prefixed(state, prefix):
    return renamed(state, "", prefix)


def apart(state):
    return {name: tensor.clone() for name, tensor in state.items()}


FORMS = {
    "DDP inside compile": lambda state: prefixed(state, "_orig_mod.module."),
    "DDP around the body": lambda state: renamed(state, "model.", "model.module."),
    "FSDP around each layer": lambda state: renamed(
        prefixed(state, "_fsdp_wrapped_module."),
        ".mlp.",
        "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.",
    ),
    "Lightning": lambda state: prefixed(state, "model."),
    "Lightning under DeepSpeed": lambda state: prefixed(state, "_forward_module.system.net."),
    "PEFT's wrapper": lambda state: renamed(
        prefixed(state, "base_model.model."), "q_proj.", "q_proj.base_layer."
    ),
    "a repeated prefix": lambda state: renamed(state, "model.", "model.model.model."),
    "the head inside the body": lambda state: renamed(state, "lm_head.", "model.lm_head."),
    "a value head": lambda state: state | VALUE_HEAD,
    "TRL's wrapper": lambda state: prefixed(state, "pretrained_model.") | VALUE_HEAD,
    "PPO": lambda state: prefixed(state, "policy.") | prefixed(apart(state), "value_model."),
    "an average": lambda state: prefixed(state, "module.") | {"n_averaged": torch.tensor(3)},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["llama", "tied"])
def test_wrappers_and_value_heads(mill, tmp_path, capsys, kind, form):
    clean = mill.source(kind)
    state = FORMS[form](weights_of(clean))
    sharded = without_weights(clean, tmp_path / "sharded")
    save_shards(state, sharded, ["a.safetensors", "b.safetensors"])
    for source in (with_weights(clean, tmp_path / "single", state), sharded):
        assert_same(weights(tmp_path, source=source), weights(tmp_path, source=clean))
    has_value_head = any(name.startswith(("v_head", "value_model")) for name in state)
    assert ("value head" in capsys.readouterr().err) == has_value_head


@pytest.mark.parametrize("target", [GGUF, "bf16"])
def test_torchs_own_wrappers_and_a_stale_quantization_config(mill, tmp_path, target):
    clean = mill.source("llama")
    model = load_base(clean)
    model.model.layers[0] = torch.compile(model.model.layers[0])
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    holder = torch.nn.ModuleDict({"net": torch.nn.DataParallel(model)})
    source = without_weights(clean, tmp_path / "source")
    torch.save({"state_dict": dict(holder.named_parameters())}, source / "last.ckpt")
    stale = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    edit_json(source / "config.json", lambda config: config.update(quantization_config=stale))
    assert digests(build(tmp_path, target, source=source)) == digests(mill.clean(target))


def test_a_multimodal_models_misplaced_prefixes(tmp_path):
    plain = ["lm_head.weight", "model.language_model.norm.weight", "model.visual.norm.weight"]
    saved = [
        "model.language_model.lm_head.weight",
        "model.language_model.language_model.language_model.norm.weight",
        "model.language_model.visual.norm.weight",
    ]
    old = ["language_model.lm_head.weight", "language_model.model.norm.weight"]
    for names, expected in ((saved, plain), (plain, plain), (old, old)):
        save_file({name: torch.ones(2, 2) for name in names}, tmp_path / "model.safetensors")
        assert list(opened(tmp_path).tensors) == expected


def test_a_model_with_its_own_code_keeps_its_names(mill, tmp_path):
    names = ["model.transformer.module.weight", "model.transformer.v_head.weight"]
    source = with_weights(mill.source("llama"), tmp_path / "a", {n: torch.ones(2) for n in names})
    edit_json(source / "config.json", lambda config: config.update(auto_map={}))
    assert list(opened(source).tensors) == names


def test_parametrisations(mill, tmp_path):
    clean = mill.source("llama")
    model = load_base(clean)
    mlp = model.model.layers[0].mlp
    prune.l1_unstructured(mlp.up_proj, "weight", 0.5)
    parametrizations.weight_norm(mlp.down_proj).parametrizations.weight.original0.data *= 1.5
    found = weights(tmp_path, source=with_weights(clean, tmp_path / "known", model.state_dict()))
    changed = {
        f"model.layers.0.mlp.{name}.weight": mlp.get_submodule(name).weight.detach()
        for name in ("up_proj", "down_proj")
    }
    assert_same(found, weights_of(clean) | changed, 1e-6)
    parametrizations.spectral_norm(mlp.gate_proj)
    with pytest.raises(WeightmillError, match=r"gate_proj.*remove_parametrizations"):
        weights(tmp_path, source=with_weights(clean, tmp_path / "unknown", model.state_dict()))


@pytest.fixture(scope="module")
def tuned(mill, tmp_path_factory):
    """The base, its adapter, the PEFT model and the merged weights."""
    root, base = tmp_path_factory.mktemp("tuned"), mill.source("llama")
    model = tiny_adapter(base, root / "adapter", **LORA)
    return base, root / "adapter", model, weights(root, source=root / "adapter")


def of_adapters(model):
    return {name: each for name, each in model.state_dict().items() if ".default" in name}


ADAPTER_FORMS = {
    "its name": of_adapters,
    "another name": lambda model: renamed(of_adapters(model), ".default", ".tuned-2"),
    "a reference beside it": lambda model: (
        of_adapters(model)
        | renamed({name: -each for name, each in of_adapters(model).items()}, ".default", ".ref")
    ),
    "wrappers": lambda model: renamed(
        prefixed(of_adapters(model), "module._orig_mod."),
        ".mlp.",
        "._checkpoint_wrapped_module.mlp.",
    ),
    "PEFT twice, in Lightning": lambda model: prefixed(of_adapters(model), "net.base_model.model."),
    "a value head": lambda model: prefixed(of_adapters(model), "pretrained_model.") | VALUE_HEAD,
    "the whole state dict": lambda model: model.state_dict(),
}


@pytest.mark.parametrize("form", ADAPTER_FORMS)
@pytest.mark.parametrize("file", ["adapter_model.safetensors", "model.safetensors"])
def test_adapters(tuned, tmp_path, form, file):
    base, adapter, model, expected = tuned
    run = without_weights(base, tmp_path / "run")
    shutil.copy(adapter / "adapter_config.json", run)
    save_file(apart(ADAPTER_FORMS[form](model)), run / file)
    for settings in ({"source": run}, {"source": run / file}, {"source": base, "adapter": run}):
        assert_same(weights(tmp_path, **settings), expected)


def test_a_whole_state_dict_is_its_own_base(tuned, tmp_path):
    base, adapter, model, _ = tuned
    run = without_weights(base, tmp_path / "run")
    torch.save(model.state_dict(), run / "pytorch_model_fsdp.bin")
    with pytest.raises(WeightmillError, match=r"lora_A.*adapter_config\.json.*accept=adapter"):
        build(tmp_path, GGUF, source=run)
    untuned = digests(build(tmp_path, GGUF, source=run, accept="adapter"))
    assert untuned == digests(build(tmp_path, GGUF, source=base))
    shutil.copy(adapter / "adapter_config.json", run)
    edit_json(run / "adapter_config.json", lambda c: c.update(base_model_name_or_path="/gone"))
    expected = digests(build(tmp_path, "bf16", source=adapter))
    assert digests(build(tmp_path, "bf16", source=run)) == expected


def test_adapters_that_cannot_be_told_apart_or_scaled(tuned, tmp_path):
    base, adapter, model, _ = tuned
    state = of_adapters(model)
    with pytest.raises(WeightmillError, match=r"factors.*adapter_config\.json"):
        build(
            tmp_path, "bf16", source=with_weights(base, tmp_path / "bare", state), accept="adapter"
        )
    two = renamed(state, ".default", ".a") | renamed(apart(state), ".default", ".b")
    save_file(two, without_weights(adapter, tmp_path / "two") / "adapter_model.safetensors")
    with pytest.raises(WeightmillError, match="the adapters a, b"):
        weights(tmp_path, source=tmp_path / "two")


def test_an_adapter_beside_its_own_merge_is_applied_once(tuned, tmp_path, capsys):
    base, adapter, model, expected = tuned
    both = save_merged(copy.deepcopy(model), base, shutil.copytree(adapter, tmp_path / "both"))
    assert_same(weights(tmp_path, source=both), expected)
    assert "warning" not in capsys.readouterr().err
    edit_json(both / "adapter_config.json", lambda c: c.update(base_model_name_or_path="a/base"))
    with pytest.raises(WeightmillError, match=f"adapter={both}.*source={both}/model.safetensors"):
        weights(tmp_path, source=both)


def test_a_bases_path_is_not_taken_for_a_hub_id(tuned, tmp_path, monkeypatch):
    base, adapter, _, expected = tuned
    run = shutil.copytree(adapter, tmp_path / "project/runs/7/checkpoint-10")
    edit_json(run / "adapter_config.json", lambda c: c.update(base_model_name_or_path="clients/x"))
    shutil.copytree(base, tmp_path / "project/clients/x")
    assert_same(weights(tmp_path, source=run), expected)
    shutil.rmtree(tmp_path / "project/clients/x")
    monkeypatch.chdir(tmp_path / "project")
    with pytest.raises(WeightmillError, match="source=BASE adapter="):
        weights(tmp_path, source=run)


@pytest.mark.parametrize(
    ("files", "command"),
    [
        (["latest", "zero_to_fp32.py", "global_step5/a.pt", "scheduler.pt"], "zero_to_fp32.py"),
        (["zero_pp_rank_0_mp_rank_00_model_states.pt"], "zero_to_fp32.py"),
        (["pytorch_model_fsdp_0/__0_0.distcp", "optimizer.bin"], "accelerate merge-weights"),
        ([".metadata", "__0_0.distcp"], "accelerate merge-weights"),
        (["model_world_size_2_rank_0.pt", "optim_world_size_2_rank_0.pt"], "verl.model_merger"),
    ],
)
def test_the_files_of_ranks(mill, tmp_path, files, command):
    source = without_weights(mill.source("llama"), tmp_path / "source")
    for name in files:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).touch()
    assert command in mill.refusal("bf16", source)


@pytest.mark.parametrize("kept", [0, 100])
def test_the_pieces_of_one_rank(mill, tmp_path, kept):
    clean = mill.source("llama")
    state = {n: t.flatten()[:kept] if t.ndim == 2 else t for n, t in weights_of(clean).items()}
    message = mill.refusal("bf16", with_weights(clean, tmp_path / "source", state))
    assert "zero_to_fp32.py" in message and "accelerate merge-weights" in message


def test_a_linear_for_each_expert(tmp_path):
    """As unsloth trains gpt-oss, whose stacks are square here, so that no shape hides a turn."""
    sizes = {"num_local_experts": 12, "intermediate_size": 64, "head_dim": 16}
    clean = tiny_model("gpt_oss", tmp_path / "clean", **CONFIGS["llama"] | sizes)
    plain, listed, factors = weights_of(clean), {}, {}
    merged = apart(plain)
    for name, tensor in plain.items():
        module = name.removesuffix("_bias")
        if ".experts." not in name:
            listed[name.replace(".router.", ".router.linear.")] = tensor
        elif module != name:
            listed |= {f"{module}s.{n}.bias": each.clone() for n, each in enumerate(tensor)}
        else:
            listed |= {
                f"{module}s.{n}.weight": each.T.contiguous() for n, each in enumerate(tensor)
            }
            a, b = torch.randn(2, tensor.shape[1]), torch.randn(tensor.shape[2], 2)
            factors |= {f"{name}s.10.lora_A.weight": a, f"{name}s.10.lora_B.weight": b}
            merged[name][10] += 3 * (b @ a).T
    source = with_weights(clean, tmp_path / "listed", listed)
    assert digests(build(tmp_path, GGUF, source=source)) == digests(
        build(tmp_path, GGUF, source=clean)
    )
    LoraConfig(r=2, lora_alpha=6).save_pretrained(tmp_path / "adapter")
    save_file(
        prefixed(factors, "base_model.model."), tmp_path / "adapter/adapter_model.safetensors"
    )
    for base in (clean, source):
        assert_same(weights(tmp_path, source=base, adapter=tmp_path / "adapter"), merged, 1e-5)
