"""Packed sources as their libraries save them, on the way to the targets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from adapters import load_base
from checkpoint_forms import edit_json, opened, weights_of, with_weights
from family_rows import Row, all_rows, saved_model
from gguf import GGUFReader, dequantize
from input_forms import GGUF, PAP, digests
from mlx_folders import converted, differing, mlx_logits
from mock_hub import serving
from models import CONFIGS, add_tokenizer, reference_logits, tiny_model
from packed_models import PACKINGS, repacked
from peft import LoraConfig, get_peft_model
from support import build, settings_for
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from weightmill.formats.inputs import Sources
from weightmill.formats.offers import describe
from weightmill.formats.rounding import rounded_twice
from weightmill.sources.checkpoints.plain import plain_weights
from weightmill.targets import TARGETS

IDS = range(3, 243, 12)
WIDE = {"hidden_size": 128, "intermediate_size": 256}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        yield hub


def assert_near(found, expected, tolerance):
    assert np.abs(found - expected).max() <= tolerance * expected.std()


def loaded_whole(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model(torch.tensor([list(IDS)])).logits[0].detach().numpy()


def said(tmp_path, target, **settings):
    resolved = settings_for(tmp_path, **settings)
    return rounded_twice(describe(TARGETS[target], Sources(resolved), resolved))


@pytest.mark.parametrize("kind", ["nf4-double", "gptq4", "awq", "nvfp4", "mlx4"])
def test_every_target_gives_the_bytes_of_the_widened_model(tmp_path, kind):
    sizes = {"num_experts": 3, "moe_intermediate_size": 64}
    clean = tiny_model("qwen3_moe", tmp_path / "clean", **sizes)
    source = tmp_path / "packed"
    wide = with_weights(clean, tmp_path / "wide", repacked(clean, source, *PACKINGS[kind]))
    for target in (GGUF, PAP, "bf16", *["experts"] * (kind != "mlx4")):
        expected = digests(build(tmp_path, target, source=wide))
        assert digests(build(tmp_path, target, source=source)) == expected, target


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_qlora_builds_as_it_stands(hub, mill, tmp_path, family):
    options = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        mill.source(family), quantization_config=options, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "base", max_shard_size="50KB")
    hub.publish("a/tiny-bnb-4bit", add_tokenizer(tmp_path / "base"))
    tuned = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapter = tmp_path / "adapter"
    tuned.save_pretrained(adapter, save_embedding_layers=False)
    named = {"base_model_name_or_path": "a/tiny-bnb-4bit"}
    edit_json(adapter / "adapter_config.json", lambda config: config.update(named))
    assert "bitsandbytes nf4" in said(tmp_path, GGUF, source=adapter, dtype="q4_0")
    assert said(tmp_path, GGUF, source=adapter, dtype="f16") is None

    sources = Sources(settings_for(tmp_path, source=adapter))
    output = build(tmp_path, "bf16", source=adapter)
    assert "quantization" not in (output / "config.json").read_text()
    loaded_whole(output)
    merged = load_base(output)
    exact = {n: torch.tensor(each.load()) for n, each in sources.weights(sources.source).items()}
    merged.load_state_dict(exact, strict=False)
    ids = torch.tensor([list(IDS)])
    # In evaluation, bitsandbytes may repack its weights for the processor, with coarser scales.
    for module in tuned.modules():
        module.train(type(module).__name__ == "Linear4bit" and not hasattr(module, "lora_A"))
    with torch.no_grad():
        assert_near(merged(ids).logits.numpy(), tuned(ids).logits.numpy(), 1e-3)


ROWS = {name: Row(name, spread=0.15) for name in CONFIGS} | all_rows()
DENSE_GRANITE = "granitemoehybrid without experts, rotating"
CHANGES = {"gpt_neox": {"intermediate_size": 1024}, DENSE_GRANITE: {"mamba_n_groups": 1}}


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *(("qwen3_5", 16), ("lfm2_moe", 16), ("gpt2", 16), ("gpt_neox", 16)),
        *(("qwen3_next", 8), ("gpt2", 8), ("mixtral", 4), ("deepseek_v3", 8), ("gpt_oss", 8)),
        *((DENSE_GRANITE, 4), ("granitemoe", 4)),
    ],
)
def test_what_mlx_holds_becomes_a_checkpoint_for_transformers(tmp_path, name, bits):
    row = replace(ROWS[name], config={**ROWS[name].config, **CHANGES.get(name, {})})
    clean = saved_model(row, tmp_path / "clean")
    source = build(tmp_path / "first", "mlx", source=clean, mlx_bits=bits, mlx_group_size=32)
    expected = (
        reference_logits(clean, IDS, auto=row.auto) if bits == 16 else mlx_logits(source, IDS)
    )
    assert_near(loaded_whole(build(tmp_path, "bf16", source=source)), expected, 2e-2)
    build(tmp_path, GGUF, source=source)


def test_codes_are_kept_or_the_run_says_otherwise(tmp_path, capsys):
    clean = tiny_model("llama", tmp_path / "clean", **WIDE)
    source = tmp_path / "packed"
    values = repacked(clean, source, *PACKINGS["gptq4-sym"])
    for target, settings in ((GGUF, {"dtype": "q4_0"}), (GGUF, {"dtype": "q8"}), ("mlx", {})):
        assert said(tmp_path, target, source=source, **settings) is None
    tensors = GGUFReader(build(tmp_path, GGUF, source=source, dtype="q4_0")).tensors
    (down,) = (each for each in tensors if each.name == "blk.1.ffn_down.weight")
    found = dequantize(down.data, down.tensor_type).astype(np.float16)
    np.testing.assert_array_equal(found, values["model.layers.1.mlp.down_proj.weight"])
    assert "twice" not in capsys.readouterr().err
    build(tmp_path, "mlx", source=source, mlx_bits=3)
    assert "rounded twice: the source holds them as 4-bit GPTQ" in capsys.readouterr().err


def test_mlx_gets_its_own_tensors_back(tmp_path):
    source = converted(tiny_model("llama", tmp_path / "clean", **WIDE), tmp_path / "packed")
    assert differing(build(tmp_path, "mlx", source=source), source) == []


def test_autogptqs_biases_of_zeros(mill, tmp_path):
    source = tmp_path / "packed"
    repacked(mill.source("llama"), source, *PACKINGS["gptq4"])
    state = weights_of(source)
    scales = {name: each for name, each in state.items() if name.endswith(".scales")}
    state |= {name.replace("scales", "bias"): 0 * each[0] for name, each in scales.items()}
    biased = with_weights(source, tmp_path / "biased", state)
    expected = digests(build(tmp_path, GGUF, source=source))
    assert digests(build(tmp_path, GGUF, source=biased)) == expected


def test_mxfp4_experts_are_widened_for_bf16(tmp_path):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}
    clean = tiny_model("gpt_oss", tmp_path / "clean", **CONFIGS["llama"] | sizes)
    state, expected = weights_of(clean), {}
    for name in [name for name in state if name.endswith("_proj")]:
        count, cols, rows = state.pop(name).shape
        blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)
    source = with_weights(clean, tmp_path / "packed", state)
    found = weights_of(build(tmp_path, "bf16", source=source))
    assert all(torch.equal(found[name], values) for name, values in expected.items())


@pytest.mark.parametrize(("kind", "scheme"), [("gptq4-sym", "w4a16"), ("mlx-nvfp4", "nvfp4a16")])
def test_vllm_keeps_another_librarys_codes(tmp_path, kind, scheme):
    clean = tiny_model("llama", tmp_path / "clean", **WIDE)
    source = tmp_path / "packed"
    wide = with_weights(clean, tmp_path / "wide", repacked(clean, source, *PACKINGS[kind]))
    assert said(tmp_path, "vllm", source=source, scheme=scheme) is None
    assert "twice" in said(tmp_path, "vllm", source=source, scheme="fp8_dynamic")
    output = build(tmp_path, "vllm", source=source, scheme=scheme)
    found = plain_weights(opened(output))
    for name, values in weights_of(wide).items():
        assert_near(found[name].load().astype(np.float32), values.float().numpy(), 0.02)
