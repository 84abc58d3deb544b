import fp8_models as fp8
import pytest
import torch
from fp8_models import files_of, load, signatures
from safetensors.torch import save_file
from support import build

from weightmill.errors import WeightmillError

EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@pytest.fixture
def source(tmp_path):
    return fp8.deepseek_checkpoint(tmp_path / "source")


def adapt(folder, source, module):
    """A rank-1 adapter, whose product has no order of summation, and the tensors that it gives."""
    tensors = fp8.widen_all(load(source))
    weight, generator = tensors[f"{module}.weight"], torch.Generator().manual_seed(0)
    b = torch.randn(weight.shape[0], 1, generator=generator) / 10
    a = torch.randn(1, weight.shape[1], generator=generator) / 10
    folder.mkdir()
    stem = f"base_model.model.{module}"
    factors = {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": [module]}
    fp8.write_json(folder / "adapter_config.json", config)
    return folder, tensors | {f"{module}.weight": (weight.float() + 2 * (b * a)).bfloat16()}


def test_bf16_and_experts_round_once(tmp_path, source):
    adapter, expected = adapt(tmp_path / "adapter", source, EXPERT)
    output = build(tmp_path / "1", "bf16", source=source, adapter=adapter)
    assert signatures(load(output)) == signatures(expected)
    direct = build(tmp_path / "2", "experts", source=source, adapter=adapter)
    assert files_of(direct) == files_of(build(tmp_path / "3", "experts", source=output))


def test_merged_takes_an_adapter_of_the_added_layers(tmp_path, source):
    module = "model.layers.3.self_attn.o_proj"
    adapter, expected = adapt(tmp_path / "adapter", source, module)
    quantized = fp8.dropped_mtp(tmp_path / "quantized", source)
    output = build(tmp_path, "merged", source=source, quantized=quantized, adapter=adapter)
    assert torch.equal(load(output)[f"{module}.weight"], expected[f"{module}.weight"])


def test_merged_refuses_an_adapter_of_quantised_layers(tmp_path, source):
    adapter, _ = adapt(tmp_path / "adapter", source, EXPERT)
    quantized = fp8.dropped_mtp(tmp_path / "quantized", source)
    with pytest.raises(WeightmillError, match="Build output/bf16 with the adapter"):
        build(tmp_path, "merged", source=source, quantized=quantized, adapter=adapter)
