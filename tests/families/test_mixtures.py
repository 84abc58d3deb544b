"""What the proof's rows leave out: published spellings, MXFP4, MTP layers and refusals."""

import functools
import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from family_rows import PROMPT, logits
from family_rows.mixtures import ROWS
from gguf_files import fields_of, tensors_of, write_gguf
from planting import judge, statuses
from safetensors.torch import load_file, save_file
from support import build, require
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from weightmill.errors import WeightmillError
from weightmill.runtime import llama_cpp

WEIGHTS = "model.safetensors"
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda n: ROWS[n].make(ROWS[n], tmp_path_factory.mktemp("row") / "made"))


@pytest.fixture
def source_of(made, tmp_path):
    """A copy of a row's checkpoint, with changes to its config. `...` removes a key."""

    def copy(name, folder="source", **changes):
        source = shutil.copytree(made(name), tmp_path / folder)
        config = json.loads((source / "config.json").read_text()) | changes
        (source / "config.json").write_text(
            json.dumps({k: v for k, v in config.items() if v != ...})
        )
        return source

    return copy


def evaluated(path):
    require(llama_cpp.EVALUATE)
    return llama_cpp.evaluate(path, PROMPT)[1]


@pytest.mark.parametrize(
    "name",
    ["deepseek_v3", "glm4_moe", "qwen3_next", "qwen3_5_moe", "granitemoehybrid", "lfm2_moe"],
)
def test_fused_experts_give_the_bytes_of_the_published_names(source_of, name):
    published, fused = source_of(name), source_of(name, "fused")
    model = getattr(transformers, ROWS[name].auto).from_pretrained(published)
    model.save_pretrained(fused, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(fused / WEIGHTS))
    assert write_gguf(fused, "fused.gguf").read_bytes() == write_gguf(published).read_bytes()


OLD_ROPE = {"rope_parameters": ..., "rope_theta": 1000}
DEEPSEEK = {
    **OLD_ROPE,
    **{"moe_layer_freq": 1, "ep_size": 1, "aux_loss_alpha": 0.001, "seq_aux": True},
    **{"head_dim": ..., "qk_head_dim": ..., "rope_interleave": ...},
}
PUBLISHED = {
    "deepseek_v2": DEEPSEEK
    | {"scoring_func": "softmax", "n_group": 1, "topk_group": 1}
    | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707, "beta_fast": 32}},
    "deepseek_v3": DEEPSEEK
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_slow": 1}},
    "gpt_oss": OLD_ROPE
    | {"rope_scaling": YARN, "experts_per_token": 2, "initial_context_length": 64}
    | {"swiglu_alpha": ...},
    "qwen3_next": {"rope_parameters": ..., "rope_theta": 10000, "rope_scaling": None}
    | {"layer_types": ..., "full_attention_interval": 2, "use_sliding_window": False},
    "qwen3_5_text": {"attn_output_gate": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"], "time_step_limit": ...}
    | {"position_embedding_type": "nope", "normalization_function": "rmsnorm"},
    "lfm2": {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": ...}
    | {"block_ff_dim": 256, "block_use_swiglu": True, "conv_dim": 256, "tie_embedding": True},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_as_its_makers_publish_it(source_of, name, capsys):
    old, new = source_of(name, **PUBLISHED[name]), source_of(name, "new")
    assert write_gguf(old).read_bytes() == write_gguf(new, "new.gguf").read_bytes()
    assert "does not know" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1},
            "ranks a group by its best expert",
        ),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob.*accept=routing"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"num_hidden_layers": 27}, "Lite model"),
        ("deepseek_v3", {"n_group": 3}, "cannot form 3 groups"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("glm4_moe", {"n_shared_experts": 0}, "without a shared one"),
        ("glm4_moe", {"n_routed_experts": 1024}, "over 512 experts"),
        ("glm4_moe", {"hidden_act": "gelu"}, "activation gelu"),
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit is 10"),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3_next", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        (
            "qwen3_5_text",
            {"layer_types": ["full_attention", "linear_attention"] * 2},
            "layer_types",
        ),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 4}, "one kind only"),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 3}, "one kind only"),
        ("granitemoehybrid", {"mamba_expand": 4}, "mamba_expand"),
        ("granitemoehybrid", {"time_step_limit": [0, 0.1]}, "time_step_limit"),
        ("lfm2", {"layer_types": ["full_attention"] * 3}, "one kind only"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2_moe", {"routed_scaling_factor": 2}, "routed_scaling_factor"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(source_of, name, changes, message):
    with pytest.raises(WeightmillError, match=message):
        write_gguf(source_of(name, **changes))


def test_the_yarn_of_published_gpt_oss_is_close_and_warned_of(source_of, capsys):
    require(llama_cpp.EVALUATE)
    source = source_of("gpt_oss", rope_parameters=..., max_position_embeddings=131072)
    path = write_gguf(source)
    assert "drift from transformers' on long texts" in capsys.readouterr().err
    assert fields_of(path)["gpt-oss.rope.scaling.yarn_truncate"] is False
    ours, theirs = logits(ROWS["gpt_oss"], source, path)
    assert np.median(np.abs(ours - theirs).max(axis=1)) < 0.02 * theirs.std()


def mxfp4_and_widened(source_of):
    """gpt-oss with random MXFP4 experts, and the same with those as transformers widens them."""
    packed = source_of("gpt_oss", quantization_config={"quant_method": "mxfp4"})
    wide, random = source_of("gpt_oss", "wide"), torch.Generator().manual_seed(0)
    codes, values = load_file(packed / WEIGHTS), load_file(wide / WEIGHTS)
    for key in [key for key in codes if key.endswith("_proj")]:
        count, cols, rows = codes.pop(key).shape
        shape, options = (count, rows, cols // 32), {"generator": random, "dtype": torch.uint8}
        blocks = codes[f"{key}_blocks"] = torch.randint(256, (*shape, 16), **options)
        scales = codes[f"{key}_scales"] = torch.randint(118, 123, shape, **options)
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(codes, packed / WEIGHTS)
    save_file(values, wide / WEIGHTS)
    return packed, wide


@pytest.mark.parametrize("dtype", ["f32", "q4_k_m"])
def test_mxfp4_experts_keep_every_value(source_of, tmp_path, dtype):
    packed, wide = mxfp4_and_widened(source_of)
    found = tensors_of(build(tmp_path, "model.gguf", source=packed, dtype=dtype))
    expected = tensors_of(write_gguf(wide))
    experts = [name for name in expected if name.endswith("_exps.weight")]
    assert len(experts) == 6
    for name in experts:
        assert found[name].tensor_type.name == "MXFP4"
        values = gguf.dequantize(found[name].data, found[name].tensor_type)
        np.testing.assert_array_equal(values, expected[name].data)


def test_llama_cpp_runs_mxfp4_experts(source_of):
    require(llama_cpp.EVALUATE)
    packed, wide = mxfp4_and_widened(source_of)
    ours, theirs = logits(ROWS["gpt_oss"], wide, write_gguf(packed))
    # ggml rounds the inputs of such a matrix to 8 bits, which changes a few tokens' experts.
    assert np.median(np.abs(ours - theirs).max(axis=1)) < 0.1 * theirs.std()


def test_mxfp4_experts_pass_verification(source_of, tmp_path):
    require(llama_cpp.EVALUATE)
    settings = {"source": mxfp4_and_widened(source_of)[0], "dtype": "f32"}
    build(tmp_path, "model.gguf", **settings)
    assert set(statuses(judge(tmp_path, "model.gguf", **settings)).values()) == {"passed"}


def test_an_mxfp4_scale_that_is_nan(source_of):
    packed, _ = mxfp4_and_widened(source_of)
    tensors = load_file(packed / WEIGHTS)
    tensors["model.layers.1.mlp.experts.down_proj_scales"][3, 2, 1] = 255
    save_file(tensors, packed / WEIGHTS)
    with pytest.raises(WeightmillError, match=r"layers\.1.*down_proj_scales holds NaN"):
        write_gguf(packed)


def with_mtp(source, last, layer, extras):
    """Add an MTP layer: the last layer again under another name, and `extras` by their shapes."""
    tensors, random = load_file(source / WEIGHTS), torch.Generator().manual_seed(0)
    added = {layer + k.split(last)[1]: v.clone() for k, v in tensors.items() if last in k}
    added |= {f"{k}.weight": torch.randn(shape, generator=random) for k, shape in extras.items()}
    save_file(tensors | added, source / WEIGHTS)
    return added


def with_numbered_mtp(source):
    extras = {"eh_proj": (256, 512), "enorm": (256,), "hnorm": (256,), "shared_head.norm": (256,)}
    extras |= {"embed_tokens": (320, 256), "shared_head.head": (320, 256)}
    layer = "model.layers.3."
    return with_mtp(source, "layers.2.", layer, {layer + k: v for k, v in extras.items()})


def with_named_mtp(source):
    extras = {f"mtp.{k}": (256,) for k in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return with_mtp(source, "layers.3.", "mtp.layers.0.", extras | {"mtp.fc": (256, 512)})


@pytest.mark.parametrize(
    ("name", "add", "saved", "placed", "shift"),
    [
        ("glm4_moe", with_numbered_mtp, "model.layers.3.hnorm", "blk.3.nextn.hnorm", 0),
        ("qwen3_5", with_named_mtp, "mtp.pre_fc_norm_hidden", "blk.4.nextn.hnorm", 1),
        ("qwen3_5_moe", with_named_mtp, "mtp.norm", "blk.4.nextn.shared_head_norm", 1),
    ],
)
def test_an_mtp_layer_is_carried_and_changes_no_logit(
    source_of, capsys, name, add, saved, placed, shift
):
    source = source_of(name)
    plain, added = write_gguf(source, "plain.gguf"), add(source)
    capsys.readouterr()
    path = write_gguf(source)
    assert "MTP" not in capsys.readouterr().err
    fields = fields_of(path)
    assert fields[f"{fields['general.architecture']}.nextn_predict_layers"] == 1
    found = tensors_of(path)[f"{placed}.weight"].data
    np.testing.assert_array_equal(found, added[f"{saved}.weight"] + shift)
    np.testing.assert_array_equal(evaluated(path), evaluated(plain))


@pytest.mark.parametrize(
    ("name", "add"), [("deepseek_v3", with_numbered_mtp), ("qwen3_next", with_named_mtp)]
)
def test_an_mtp_layer_without_a_place_is_named(source_of, capsys, name, add):
    source = source_of(name)
    plain = write_gguf(source, "plain.gguf")
    add(source)
    assert write_gguf(source).read_bytes() == plain.read_bytes()
    assert "has MTP layers" in capsys.readouterr().err
