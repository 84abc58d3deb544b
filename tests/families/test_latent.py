"""What the rows of family_rows/latent.py leave out: published forms, MTP layers and refusals."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_forms import edit_json, opened, weights_of, with_weights
from family_rows import PROMPT, use_judge
from family_rows.latent import ROWS, kimis_tokenizer, update_json, with_tiktoken
from gguf_files import fields_of, tensors_of, write_gguf
from mlx_folders import mlx_logits
from models import END, TEXT, reference_logits
from packed_models import compressed
from planting import check, failed, judge, rewrite_gguf, static_checks, statuses
from support import build

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.fitting.network import Network
from weightmill.models.reading.registry import read_config
from weightmill.runtime import llama_cpp
from weightmill.sources.checkpoints.checkpoint import Checkpoint

OWN_CODE = {"auto_map": {"AutoModel": "modeling_own.Own"}}  # with which an unknown key is refused
YARN = {"type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
ROUTED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
KIMI = {
    **ROUTED,
    **{"model_type": "kimi_k2", "aux_loss_alpha": 0.001, "seq_aux": True, "pretraining_tp": 1},
    **{"num_nextn_predict_layers": 0, "n_routed_experts": 384, "n_group": 1, "topk_group": 1},
    "rope_scaling": YARN | {"factor": 64.0, "original_max_position_embeddings": 4096},
}
GLM = {
    **ROUTED,
    **{"model_type": "glm_moe_dsa", "rope_interleave": True, "indexer_rope_interleave": True},
    **{"head_dim": 64, "qk_head_dim": 256, "num_nextn_predict_layers": 1},
}
MINIMAX = {
    **{"model_type": "minimax_m2", "attn_type_list": [1] * 62, "rotary_dim": 64},
    **{"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1},
    **{"use_qk_norm": True, "qk_norm_type": "per_layer", "shared_intermediate_size": 0},
    **{"scoring_func": "sigmoid", "use_routing_bias": True},
}
# The keys of the makers' configs that transformers' classes lack or spell otherwise.
PUBLISHED = {
    "Kimi-K2": KIMI,
    "Kimi-K2.5": {
        **{"model_type": "kimi_k25", "text_config": KIMI | OWN_CODE, "ignore_index": -100},
        **{"media_placeholder_token_id": 163605, "use_unified_vision_chunk": True},
        "video_placeholder": "<|kimi_k25_video_placeholder|>",
    },
    "DeepSeek-V3.2": {
        **{**ROUTED, "model_type": "deepseek_v32", "num_nextn_predict_layers": 1},
        "rope_scaling": YARN | {"factor": 40, "original_max_position_embeddings": 4096},
    },
    "GLM-5": GLM,
    "GLM-5.2": {
        **{**GLM, "head_dim": 192, "moe_router_dtype": "float32", "num_experts": 256},
        **{"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None},
        "index_share_for_mtp_iteration": True,
        "layer_types": ["deepseek_sparse_attention"] * 78,
    },
    "MiniMax-M2.5": MINIMAX,
    "Mistral-Small-4": {
        "model_type": "mistral3",
        "text_config": {
            **{"model_type": "mistral4", "head_dim": 128, "qk_head_dim": 128, "mlp_bias": False},
            "rope_parameters": YARN
            | {"factor": 128.0, "original_max_position_embeddings": 8192, "rope_theta": 1e4}
            | {"llama_4_scaling_beta": 0.1, "rope_type": "yarn"},
        },
    },
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda n: ROWS[n].make(ROWS[n], tmp_path_factory.mktemp("row") / "made"))


@pytest.fixture
def source_of(made, tmp_path):
    """A copy of a row's checkpoint, with changes to its config."""

    def copy(name, **changes):
        source = shutil.copytree(made(name), tmp_path / "source")
        update_json(source / "config.json", **changes)
        return source

    return copy


def read(config):
    return read_config(Checkpoint("my-model", Path("my-model"), config, {}, {}, {}, ()))


def error(source, path, flags=()):
    ids, ours = llama_cpp.evaluate(path, PROMPT, flags=flags)
    theirs = reference_logits(source, ids)
    return np.abs(ours - theirs).max() / theirs.std()


def same_tensors(first, second):
    ours, theirs = tensors_of(first), tensors_of(second)
    assert ours.keys() == theirs.keys()
    return all(np.array_equal(ours[name].data, theirs[name].data) for name in ours)


@pytest.mark.parametrize(
    "config",
    [
        *PUBLISHED.values(),
        GLM | {"num_hidden_layers": 4, "index_topk_pattern": "FSSF", "index_topk_freq": 2},
        MINIMAX | {"partial_rotary_factor": 0.25},
    ],
    ids=[*PUBLISHED, "a pattern of indexers", "two rotary widths"],
)
def test_published_keys_mean_what_transformers_takes_them_to(config, capsys):
    from transformers import AutoConfig

    ours = read(config | OWN_CODE)
    assert capsys.readouterr().err == ""
    given = json.loads(json.dumps(config).replace('"kimi_k2"', '"deepseek_v3"'))
    theirs = read(json.loads(AutoConfig.for_model(**given).to_json_string(use_diff=False)))
    assert ours.entries() == theirs.entries()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("deepseek_v32", {"index_head_dim": 96}, "power of two"),
        ("deepseek_v32", {"index_head_dim": 8}, "16 of an indexer's 8"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "no earlier indexer"),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FS"}, "F or S"),
        ("glm_moe_dsa", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn rotary scaling"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "linear attention"),
        ("minimax_m2", {"use_qk_norm": False}, "use_qk_norm"),
        ("mistral4", {"qk_nope_head_dim": 16}, "partial_rotary_factor"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(source_of, name, changes, cause):
    with pytest.raises(WeightmillError, match=cause):
        write_gguf(source_of(name, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("glm_moe_dsa with shared indexers", {}, "share an indexer"),
        ("deepseek_v32", {"num_experts_per_tok": 1}, "one expert a token"),
        ("minimax_m2 tied, with YaRN", {}, "yarn rotary scaling"),
    ],
)
def test_what_mlx_lm_would_compute_otherwise_is_refused(source_of, name, changes, cause, tmp_path):
    with pytest.raises(WrongTarget, match=cause):
        build(tmp_path, "mlx", source=source_of(name, **changes))


@pytest.mark.parametrize("build_name", ["9222", "current"])
def test_kimi_k2s_yarn_is_right_only_with_its_flags(source_of, build_name, tmp_path, monkeypatch):
    use_judge(monkeypatch, build_name)
    sharp = YARN | {"beta_fast": 1.0, "factor": 4.0, "original_max_position_embeddings": 64}
    source = source_of("kimi_k2", rope_scaling=sharp, rope_parameters=None, rope_theta=1000.0)
    twin = shutil.copytree(source, tmp_path / "twin")
    edit_json(twin / "config.json", lambda config: config.update(model_type="deepseek_v3"))
    with pytest.raises(WeightmillError, match=r"--yarn-beta-fast 1 .*accept=runtime_limits"):
        write_gguf(source)
    settings = {"source": source, "dtype": "f32", "accept": "runtime_limits"}
    path = build(tmp_path, "model.gguf", **settings)
    assert error(twin, path, ["--yarn-beta-fast", "1"]) < 1e-3 < 0.1 < error(twin, path)
    if build_name == "9222":
        assert set(statuses(judge(tmp_path, "model.gguf", **settings)).values()) == {"passed"}
        ours = mlx_logits(build(tmp_path / "mlx", "mlx", source=source, mlx_bits=16), range(40))
        np.testing.assert_allclose(ours, reference_logits(twin, range(40)), atol=1e-3)


@pytest.mark.parametrize("name", ["kimi_k2", "kimi_k25 as published"])
def test_mlx_lm_loads_kimis_tokenizer_without_its_code(source_of, name, tmp_path):
    from mlx_lm import load

    source = source_of(name)
    if name != "kimi_k2":
        with_tiktoken(source)
    folder = build(tmp_path, "mlx", source=source, mlx_bits=16)
    text, (_, tokenizer) = f"[BOS]{TEXT}{END}", load(str(folder))
    assert tokenizer.encode(text) == kimis_tokenizer().encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    document = judge(tmp_path, "mlx", source=source, mlx_bits=16)
    assert set(statuses(document).values()) == {"passed"}


def test_kimi_k25s_int4_experts_give_what_compressed_tensors_widens(made, tmp_path):
    clean, saved, values = made("kimi_k25 as published"), {}, {}
    pack, scheme = compressed("W4A16", "pack-quantized", group_size=32)
    for name, weight in weights_of(clean).items():
        parts, values[name] = pack(weight) if ".experts." in name else ({}, weight)
        stem = name.removesuffix("weight")
        saved |= {stem + end: each.clone() for end, each in parts.items()} or {name: weight}
    source = with_weights(clean, tmp_path / "packed", saved)
    edit_json(source / "config.json", lambda c: c["text_config"].update(quantization_config=scheme))
    wide = with_weights(clean, tmp_path / "wide", values)
    ours = build(tmp_path, "model.gguf", source=source, dtype="f32")
    assert same_tensors(ours, write_gguf(wide))
    assert set(statuses(judge(tmp_path, "model.gguf", source=source, dtype="f32")).values()) == {
        "passed"
    }


def test_mistral_4s_fp8_has_a_scale_for_each_matrix_or_expert(made, tmp_path):
    clean, saved, values = made("mistral3 around mistral4"), {}, {}
    for name, weight in weights_of(clean).items():
        saved[name] = values[name] = weight
        if "language_model" in name and "_proj" in name:
            scale = weight.abs().amax((-2, -1), keepdim=weight.ndim == 3).bfloat16() / 256
            saved[name] = (weight / scale.float()).to(torch.float8_e4m3fn)
            saved[f"{name}_scale_inv"] = scale
            owner = name.removesuffix("weight") if weight.ndim == 2 else f"{name}_"
            saved[f"{owner}activation_scale"] = torch.ones(weight.shape[:-2])
            values[name] = (saved[name].float() * scale.float()).bfloat16()
    assert any(name.endswith("experts.gate_up_proj_scale_inv") for name in saved)
    source = with_weights(clean, tmp_path / "fp8", saved)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    update_json(source / "config.json", quantization_config=scheme)
    wide = with_weights(clean, tmp_path / "wide", values)
    assert same_tensors(write_gguf(source, "fp8.gguf"), write_gguf(wide))


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_an_mtp_layer_is_carried_and_changes_no_logit(made, name, tmp_path, capsys, monkeypatch):
    use_judge(monkeypatch, "current")
    tensors, random = weights_of(made(name)), torch.Generator().manual_seed(0)
    tensors |= {
        k.replace(".2.", ".3.", 1): v.clone() for k, v in tensors.items() if "layers.2." in k
    }
    shapes = {"eh_proj": (256, 512), "enorm": (256,), "hnorm": (256,), "shared_head.norm": (256,)}
    for module, shape in shapes.items():
        tensors[f"model.layers.3.{module}.weight"] = torch.randn(shape, generator=random)
    source = with_weights(made(name), tmp_path / "source", tensors)
    update_json(source / "config.json", num_nextn_predict_layers=1)
    capsys.readouterr()
    path = write_gguf(source)
    assert "MTP" not in capsys.readouterr().err
    fields, found = fields_of(path), tensors_of(path)
    assert fields[f"{fields['general.architecture']}.nextn_predict_layers"] == 1
    assert "blk.3.indexer.attn_k.weight" in found
    hnorm = tensors["model.layers.3.hnorm.weight"]
    np.testing.assert_array_equal(found["blk.3.nextn.hnorm.weight"].data, hnorm)
    assert error(made(name), path) < 1e-3


def test_a_layer_that_is_told_to_share_leaves_its_indexer_out(source_of, monkeypatch):
    use_judge(monkeypatch, "current")
    source = source_of("glm_moe_dsa", indexer_types=None, index_topk_freq=2)
    path = write_gguf(source)
    assert [f"blk.{n}.indexer.proj.weight" in tensors_of(path) for n in range(3)] == [1, 1, 0]
    assert error(source, path) < 1e-3


def test_build_9222_is_no_judge_of_glm_5(made, tmp_path, monkeypatch):
    """It loads the file, and attends to every token."""
    use_judge(monkeypatch, "9222")
    settings = {"source": made("glm_moe_dsa"), "dtype": "f32"}
    assert error(settings["source"], build(tmp_path, "model.gguf", **settings)) > 0.1
    document = judge(tmp_path, "model.gguf", **settings)
    assert not failed(document)
    assert "newer llama.cpp" in check(document, "logits")["reason"]


@pytest.mark.parametrize(
    ("name", "fails"), [("glm_moe_dsa", False), ("glm_moe_dsa with shared indexers", True)]
)
def test_a_file_may_leave_out_a_list_of_indexers_that_is_the_default(made, name, fails, tmp_path):
    settings = {"source": made(name), "dtype": "f32"}
    ours, unlisted = build(tmp_path, "model.gguf", **settings), tmp_path / "unlisted.gguf"
    rewrite_gguf(ours, unlisted, **{"glm-dsa.attention.indexer.types": None})
    assert static_checks(tmp_path, "model.gguf", unlisted, **settings)() == fails


@pytest.mark.parametrize("name", ["kimi_k2", "kimi_k25", "mistral4"])
def test_statistics_find_every_weight_in_transformers(made, name):
    checkpoint = opened(made(name))
    network = Network(checkpoint.config, checkpoint.tensors, "cpu")
    assert all(network.read(number) for number in network.numbers)
    assert not network.missing
