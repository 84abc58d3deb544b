"""output/vllm, judged by compressed-tensors and transformers."""

import json
import re
import shutil

import pytest
import torch
from calibrating import calibrated
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name
from models import tiny_model
from planting import check, checked, edit_json, edit_shard, judge
from safetensors.torch import load_file
from support import build

from weightmill.cli.main import main
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.tensors.kernels.compressed import SCHEMES

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LAYER = "model.layers.0."
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def made(family, folder, dtype=torch.bfloat16, **config):
    source = tiny_model(family, folder, spread=0.05, **SIZES | config)
    edit_shard(source / "model.safetensors", lambda t: t.update({n: t[n].to(dtype) for n in t}))
    return source


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return made("llama", tmp_path_factory.mktemp("dense") / "source")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return made(
        "qwen3_moe", tmp_path_factory.mktemp("mixture") / "source", moe_intermediate_size=128
    )


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def compressed(weights, config):
    """As model_free_ptq composes the library's functions, with its observer of extremes."""
    [scheme] = QuantizationConfig.model_validate(config).config_groups.values()
    compressor, args = BaseCompressor.get_value_from_registry(scheme.format), scheme.weights
    result = dict(weights)
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if (
            module == name
            or module.endswith("norm")
            or any(match_name(module, i) for i in config["ignore"])
        ):
            continue
        height, width = args.block_structure or (1, args.group_size or weight.shape[1])
        padded = torch.nn.functional.pad(
            weight, (0, -weight.shape[1] % width, 0, -len(weight) % height)
        )
        blocks = padded.view(len(padded) // height, height, -1, width)
        state = {"weight": result.pop(name)}
        if args.strategy == "tensor_group":
            parent, _, leaf = module.rpartition(".")
            leaves = next((group for group in FUSED if leaf in group), [leaf])
            peak = max(weights[f"{parent}.{each}.weight"].abs().max() for each in leaves).reshape(1)
            state["weight_global_scale"] = generate_gparam(-peak, peak)
        extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, _ = calculate_qparams(*extremes, args, state.get("weight_global_scale"))
        state = compressor.compress(state | {"weight_scale": scales.to(weight.dtype)}, scheme)
        result |= {f"{module}.{part}": tensor for part, tensor in state.items()}
    return result


def assert_same(found, expected):
    def spelled(tensor):
        return tensor.dtype, tensor.shape, tensor.contiguous().view(torch.uint8).numpy().tobytes()

    assert found.keys() == expected.keys()
    assert [name for name in found if spelled(found[name]) != spelled(expected[name])] == []


def assert_passed(document):
    assert [each["reason"] for each in document["checks"] if each["status"] != "passed"] == []


def roughen(tensors, dtype):
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "_proj" in name]:
        rows = tensors[name].float()
        rows *= 2.0 ** torch.randint(-14, 2, (len(rows), 1), generator=generator)
        rows[3], rows[4], rows[5, :128], rows[6, ::2] = 0, -0.0, 0, -0.0
        rows[7] = torch.randint(-15, 16, rows[7].shape, generator=generator) / 8  # ties
        tensors[name] = rows.to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_bytes_are_those_of_compressed_tensors(dense, tmp_path, dtype):
    source = shutil.copytree(dense, tmp_path / "source")
    edit_shard(source / "model.safetensors", lambda tensors: roughen(tensors, dtype))
    for scheme in SCHEMES:
        folder = build(tmp_path, "vllm", source=source, scheme=scheme)
        config = config_of(folder)
        assert config["ignore"] == ["lm_head", "model.embed_tokens"]
        [ours] = QuantizationConfig.model_validate(config).config_groups.values()
        preset = preset_name_to_scheme(scheme.upper(), ["Linear"])
        assert ours.input_activations == preset.input_activations
        assert ours.weights.model_dump(exclude="zp_dtype") == preset.weights.model_dump(
            exclude="zp_dtype"
        )
        assert_same(tensors_in(folder), compressed(tensors_in(source), config))


def stack_experts(tensors, transposed=False):
    start = f"{LAYER}mlp.experts."
    count = sum(name.startswith(start) for name in tensors) // 3
    for name, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        parts = ([tensors.pop(f"{start}{e}.{r}_proj.weight") for r in roles] for e in range(count))
        stack = torch.stack([*map(torch.cat, parts)])
        tensors[start + name] = stack.mT if transposed else stack


@every_scheme
def test_experts_give_the_same_bytes_however_they_are_saved(mixture, tmp_path, scheme):
    folder = build(tmp_path, "vllm", source=mixture, scheme=scheme)
    expected = compressed(tensors_in(mixture), config_of(folder))
    assert_same(tensors_in(folder), expected)
    assert expected[f"{LAYER}mlp.gate.weight"].dtype == torch.bfloat16
    assert f"{LAYER}mlp.experts.1.up_proj.weight_scale" in expected
    for transposed in (False, True):
        source = shutil.copytree(mixture, tmp_path / f"stacked-{transposed}")
        edit_shard(source / "model.safetensors", lambda t, flip=transposed: stack_experts(t, flip))
        assert_same(tensors_in(build(tmp_path, "vllm", source=source, scheme=scheme)), expected)


@every_scheme
@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_it_verifies_in_transformers(request, tmp_path, kind, scheme, capsys):
    settings = {"source": request.getfixturevalue(kind), "scheme": scheme}
    capsys.readouterr()
    folder = build(tmp_path, "vllm", **settings)
    assert "warning" not in capsys.readouterr().err
    assert f"`{scheme}`" in (folder / "README.md").read_text()
    document = judge(tmp_path, "vllm", **settings)
    assert_passed(document)
    assert check(document, "logits")["figures"]["top1_agreement"] > 0.5


def test_stacks_of_another_spelling_verify(tmp_path):
    source = made("granitemoe", tmp_path / "source", num_local_experts=3)
    tensors = tensors_in(build(tmp_path, "vllm", source=source))
    assert tensors[f"{LAYER}block_sparse_moe.experts.2.up_proj.weight"].dtype == torch.float8_e4m3fn
    document = judge(tmp_path, "vllm", source=source)
    assert_passed(document)


def scale(name, factor):
    def change(tensors):
        tensors[name] = (tensors[name].float() * factor).to(tensors[name].dtype)

    return change


@every_scheme
def test_verification_finds_planted_faults(dense, tmp_path, scheme):
    settings, key = {"source": dense, "scheme": scheme}, f"{LAYER}self_attn.k_proj"
    folder = build(tmp_path, "vllm", **settings)
    shard, codes = folder / "model.safetensors", "weight" if "fp8" in scheme else "weight_packed"
    sound = shard.read_bytes()
    faults = [
        scale(f"{key}.weight_scale", 0.93),
        lambda tensors: tensors[f"{key}.{codes}"][5].view(torch.uint8).zero_(),
        scale("model.norm.weight", 1.01),
    ]
    for fault in faults:
        edit_shard(shard, fault)
        assert checked(tmp_path, "vllm", "tensors", **settings).status == "failed"
        shard.write_bytes(sound)
    if scheme == "nvfp4a16":
        edit_shard(shard, scale(f"{key}.weight_global_scale", 1.001))
    else:
        edit_json(folder / "config.json", lambda c: c["quantization_config"]["ignore"].append(key))
    assert checked(tmp_path, "vllm", "configuration", **settings).status == "failed"


def test_an_adapter_gives_what_the_merged_bf16_gives(dense, tmp_path):
    import peft
    import transformers

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(dense), config)
    model.save_pretrained(tmp_path / "adapter")
    settings = {"source": dense, "adapter": tmp_path / "adapter", "scheme": "nvfp4a16"}
    folder = build(tmp_path, "vllm", **settings)
    merged = tensors_in(build(tmp_path, "bf16", **settings))
    assert_same(tensors_in(folder), compressed(merged, config_of(folder)))
    assert_passed(judge(tmp_path, "vllm", **settings))
    build(tmp_path, "vllm", source=dense, scheme="nvfp4a16")
    assert checked(tmp_path, "vllm", "tensors", **settings).status == "failed"


def test_fp8_is_widened_first(dense, tmp_path):
    source = build(tmp_path / "first", "vllm", source=dense, scheme="fp8_block")
    folder = build(tmp_path, "vllm", source=source, scheme="w4a16")
    widened = tensors_in(build(tmp_path, "bf16", source=source))
    assert_same(tensors_in(folder), compressed(widened, config_of(folder)))


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4a16"])
def test_a_packed_source_keeps_its_codes(dense, tmp_path, scheme):
    source = build(tmp_path / "first", "vllm", source=dense, scheme=scheme)
    assert_same(
        tensors_in(build(tmp_path, "vllm", source=source, scheme=scheme)), tensors_in(source)
    )
    assert_passed(judge(tmp_path, "vllm", source=source, scheme=scheme))


@every_scheme
def test_inspect_and_diff_know_it(dense, tmp_path, scheme, capsys):
    folder = build(tmp_path, "vllm", source=dense, scheme=scheme)
    capsys.readouterr()
    main(["inspect", str(folder)])
    assert re.search(rf"down_proj.weight +{scheme} +\[256, 384\]", capsys.readouterr().out)
    main(["diff", str(dense), str(folder)])
    assert "7 changed, 5 unchanged" in capsys.readouterr().out


def test_statistics_bring_w4a16_closer_to_the_source(dense, tmp_path):
    def divergence(**settings):
        folder = build(tmp_path, "vllm", source=dense, scheme="w4a16", **settings)
        assert ("error feedback" in (folder / "README.md").read_text()) == bool(settings)
        document = judge(tmp_path, "vllm", source=dense, scheme="w4a16")
        assert_passed(document)
        return check(document, "logits")["figures"]["kl_divergence"]

    assert divergence(calibration=calibrated(tmp_path, dense).folder) < 0.9 * divergence()


def test_towers_and_mtp_layers_stay_and_are_ignored(dense, tmp_path):
    source, matrix = shutil.copytree(dense, tmp_path / "source"), torch.ones(128, 128).bfloat16()
    kept = ["model.visual.blocks.0.attn.qkv", "mtp.layers.0.mlp.up_proj", "mtp.fc", "score"]
    kept += [f"{LAYER}linear_attn.in_proj_b", f"{LAYER}mlp.shared_expert_gate"]
    joined = [f"{LAYER}linear_attn.in_proj_qkv", f"{LAYER}linear_attn.in_proj_z"]
    added = {f"{name}.weight": matrix * at for at, name in enumerate(kept + joined, 1)}
    edit_shard(source / "model.safetensors", lambda tensors: tensors.update(added))
    edit_json(source / "config.json", lambda config: config.update(model_type="without_a_table"))
    folder = build(tmp_path, "vllm", source=source, scheme="nvfp4a16")
    tensors, ignore = tensors_in(folder), config_of(folder)["ignore"]
    assert all(torch.equal(tensors[f"{name}.weight"], added[f"{name}.weight"]) for name in kept)
    ignored = [name for name in kept + joined if any(match_name(name, each) for each in ignore)]
    assert ignored == kept
    assert len({tensors[f"{name}.weight_global_scale"].item() for name in joined}) == 1


def test_shapes_that_vllm_cannot_take_stay_in_floats(tmp_path, capsys):
    source = made("llama", tmp_path / "source", intermediate_size=208)
    for scheme, kept in (("w4a16", ["down"]), ("fp8_block", ["down", "gate", "up"])):
        folder = build(tmp_path, "vllm", source=source, scheme=scheme)
        assert f"{len(kept)} of 7 matrices stay in floats" in capsys.readouterr().err
        assert config_of(folder)["ignore"][2:] == [rf"re:.*\.mlp\.{n}_proj$" for n in kept]
        assert_same(tensors_in(folder), compressed(tensors_in(source), config_of(folder)))
        assert_passed(judge(tmp_path, "vllm", source=source, scheme=scheme))


def test_experts_that_are_too_narrow_all_stay_in_floats(tmp_path, capsys):
    source = made("qwen3_moe", tmp_path / "source", moe_intermediate_size=64)
    folder = build(tmp_path, "vllm", source=source, scheme="w4a16")
    assert "stay in floats" in capsys.readouterr().err
    assert_same(tensors_in(folder), compressed(tensors_in(source), config_of(folder)))
    assert f"{LAYER}mlp.experts.0.up_proj.weight" in tensors_in(folder)
    assert_passed(judge(tmp_path, "vllm", source=source, scheme="w4a16"))


def test_the_last_rows_may_be_a_short_block(dense, tmp_path):
    source, name = shutil.copytree(dense, tmp_path / "source"), f"{LAYER}self_attn.v_proj.weight"
    edit_shard(source / "model.safetensors", lambda t: t.update({name: t[name].repeat(2, 1)[:200]}))
    edit_json(source / "config.json", lambda config: config.update(model_type="without_a_table"))
    folder = build(tmp_path, "vllm", source=source, scheme="fp8_block")
    assert tensors_in(folder)[f"{name}_scale"].shape == (2, 2)
    assert_same(tensors_in(folder), compressed(tensors_in(source), config_of(folder)))


def test_what_has_nothing_to_quantise_is_refused(tmp_path):
    with pytest.raises(WeightmillError, match=r"can hold none .* scheme=fp8_dynamic"):
        build(tmp_path, "vllm", source=tiny_model("llama", tmp_path / "narrow"), scheme="w4a16")
    with pytest.raises(WrongTarget, match="Conv1D"):
        build(tmp_path, "vllm", source=tiny_model("gpt2", tmp_path / "transposed"))


def test_nan_names_its_tensor(dense, tmp_path):
    source, name = shutil.copytree(dense, tmp_path / "source"), f"{LAYER}mlp.up_proj.weight"
    edit_shard(source / "model.safetensors", scale(name, torch.nan))
    with pytest.raises(WeightmillError, match=f"{name} holds NaN"):
        build(tmp_path, "vllm", source=source, scheme="nvfp4a16")
