"""FP8 and MTP checkpoints, made and widened with torch."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
LINEAR = re.compile(r".*(_proj|_proj_with_mqa|_linear|\.w[123])(\.weight)?")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def write_json(path, document):
    Path(path).write_text(json.dumps(document))


def raw(tensor) -> bytes:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def signatures(tensors):
    """What two sets of tensors must share to be equal bit for bit."""
    return {
        name: f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(raw(tensor)).hexdigest()}"
        for name, tensor in tensors.items()
    }


def files_of(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    paths = [path for path in paths if path.name != ".snakemake_timestamp"]
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in paths}


def load(folder):
    """Every tensor of every shard, as a runtime that ignores the index finds them."""
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        held = load_file(path)
        assert not held.keys() & tensors.keys(), f"{path.name} repeats a tensor"
        tensors |= {name: tensor.clone() for name, tensor in held.items()}
    return tensors


def save(folder, tensors, config=None, *, shards=1, shard_of=None, stem="model", index=INDEX):
    """Save a checkpoint. Unless `shard_of(name)` says otherwise, tensors are dealt out in turn."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config or {})
    weight_map = {}
    for place, name in enumerate(tensors):
        number = shard_of(name) if shard_of else place % shards
        tail = f"-{number + 1:05d}-of-{shards:05d}" if shards > 1 else ""
        weight_map[name] = f"{stem}{tail}.safetensors"
    for shard in set(weight_map.values()):
        held = {n: t.contiguous().clone() for n, t in tensors.items() if weight_map[n] == shard}
        save_file(held, folder / shard, {"format": "pt"})
    if shards > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / index, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return folder


def edit(folder, name):
    """Negate one tensor of a sharded checkpoint."""
    shard = Path(folder) / read_json(Path(folder) / INDEX)["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name] = (-tensors[name].float()).to(tensors[name].dtype)
    save_file(tensors, shard, {"format": "pt"})


def spread(scale, shape, block):
    rows = scale.float().repeat_interleave(block[0], -2)[..., : shape[-2], :]
    return rows.repeat_interleave(block[1], -1)[..., : shape[-1]]


def widened(codes, scale, block=(128, 128)):
    return (codes.float() * spread(scale, codes.shape, block)).bfloat16()


def widen_all(tensors, block=(128, 128)):
    """What output/bf16 must hold, for DeepSeek's dialect."""
    return {
        name: widened(tensor, tensors[f"{name}_scale_inv"], block)
        if f"{name}_scale_inv" in tensors
        else tensor
        for name, tensor in tensors.items()
        if not name.endswith("_scale_inv")
    }


def quantize_tensors(tensors, block=(128, 128)):
    """Linear weights as e4m3 with a `_scale_inv` grid, and the rest as they are."""
    result = {}
    for name, tensor in tensors.items():
        result[name] = tensor
        if tensor.ndim >= 2 and LINEAR.fullmatch(name) and "eh_proj" not in name:
            peaks = torch.nn.functional.max_pool2d(
                tensor.float().abs()[None], block, ceil_mode=True
            )
            scale = peaks[0].clamp(min=1e-12) / 448
            codes = (tensor.float() / spread(scale, tensor.shape, block)).clamp(-448, 448)
            result |= {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
    return result


def fp8_config(config, block=(128, 128)):
    return {**config, "quantization_config": {**FP8_CONFIG, "weight_block_size": list(block)}}


def quantize_to_fp8(folder, out, *, block=(128, 128), shards=2):
    """Copy a checkpoint as block FP8. With several shards, no scale is in its weight's."""
    config = fp8_config(read_json(Path(folder) / "config.json"), block)
    save(out, quantize_tensors(load(folder), block), config, shards=shards)
    for path in Path(folder).iterdir():
        if path.suffix in (".json", ".txt", ".model") and path.name not in (INDEX, "config.json"):
            shutil.copyfile(path, Path(out) / path.name)
    return Path(out)


def deepseek_tensors(*, layers=3, experts=4, hidden=192, inner=64, seed=0):
    """BF16 tensors and a config: one dense layer, then MoE layers, then one MTP layer."""
    shapes = {"model.embed_tokens.weight": (48, hidden), "lm_head.weight": (48, hidden)}
    for layer in range(layers + 1):
        modules = {"input_layernorm": (hidden,), "self_attn.o_proj": (hidden, 136)}
        routed = [f"mlp.experts.{expert}" for expert in range(experts)]
        for block in ["mlp"] if layer == 0 else [*routed, "mlp.shared_experts"]:
            sizes = [(inner, hidden), (inner, hidden), (hidden, inner)]
            modules |= {f"{block}.{p}": size for p, size in zip(PROJECTIONS, sizes, strict=True)}
        if layer > 0:
            modules["mlp.gate"] = (experts, hidden)
        if layer == layers:
            modules |= {"enorm": (hidden,), "hnorm": (hidden,), "eh_proj": (hidden, 2 * hidden)}
        shapes |= {f"model.layers.{layer}.{name}.weight": s for name, s in modules.items()}
    generator = torch.Generator().manual_seed(seed)
    tensors = {n: (torch.randn(s, generator=generator) / 20).bfloat16() for n, s in shapes.items()}
    config = {
        "model_type": "deepseek_v3",
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "n_routed_experts": experts,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
    }
    return tensors, config


def deepseek_checkpoint(folder, *, layers=3, **sizes):
    """A DeepSeek-style FP8 checkpoint. Shard 1 has the ends, and shard N + 2 has layer N."""
    tensors, config = deepseek_tensors(layers=layers, **sizes)

    def shard_of(name):
        return int(name.split(".")[2]) + 1 if ".layers." in name else 0

    quantized = quantize_tensors(tensors)
    return save(folder, quantized, fp8_config(config), shards=layers + 2, shard_of=shard_of)


def dropped_mtp(folder, source):
    """What msmodelslim makes of `deepseek_checkpoint`: int8, described, and without MTP."""
    config = read_json(Path(source) / "config.json")
    del config["quantization_config"]
    prefix = f"model.layers.{config['num_hidden_layers']}."
    tensors = {
        name: tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor
        for name, tensor in load(source).items()
        if not name.startswith(prefix) and not name.endswith("_scale_inv")
    }
    stem = "quant_model_weights"
    save(folder, tensors, config, shards=2, stem=stem, index=f"{stem}.safetensors.index.json")
    kinds = {name: "W8A8" if t.dtype == torch.int8 else "FLOAT" for name, t in tensors.items()}
    write_json(Path(folder) / "quant_model_description.json", kinds)
    return Path(folder)


def transformers_moe(family, folder):
    """A small deepseek_v3, glm4_moe or qwen3_next from transformers' own class, in BF16."""
    from transformers import AutoConfig, AutoModelForCausalLM

    routed = {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    own = {
        "deepseek_v3": {**routed, **latent, "qk_nope_head_dim": 16, "v_head_dim": 16},
        "glm4_moe": {**routed, "head_dim": 32},
        "qwen3_next": {
            **linear,
            "linear_num_value_heads": 2,
            "num_experts": 4,
            "head_dim": 32,
            "mlp_only_layers": [0],
            "shared_expert_intermediate_size": 64,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        },
    }[family]
    sizes = {"hidden_size": 128, "intermediate_size": 160, "moe_intermediate_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(
        family, vocab_size=64, num_hidden_layers=3, **sizes, **heads, **own
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder)
    return model
