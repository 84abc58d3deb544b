"""Qwen4-Exp, DeepSeek-V4 and GLM-5-Next in the forms that their makers publish."""

import copy
import functools
import itertools
import re
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoint_forms import edit_json, opened, weights_of, with_weights, without_weights
from family_rows import PROMPT, use_judge
from family_rows.streams import ROWS
from gguf_files import fields_of, tensors_of, write_gguf, write_pieces
from mock_hub import serving
from planting import checked, rewrite_gguf, statuses, verified
from support import build, settings_for

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf.fitted import check_size
from weightmill.formats.gguf.mapping import draft_of
from weightmill.formats.gguf.write import layout, plain_mix, source_model
from weightmill.formats.inputs import Sources
from weightmill.models.gguf.limits import differences
from weightmill.models.reading.registry import read_config
from weightmill.runtime import llama_cpp
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.verification.gguf.tensors import PAIRS

QWEN, DEEPSEEK, GLM = "qwen4_exp_text", "deepseek_v4", "glm5_next"
TABLE = "model.layers.2.ple.ple_embedding"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# Of each published config, what differs from transformers' defaults or is no field of its class.
QWEN_FLASH = {
    **{"hidden_size": 2560, "num_hidden_layers": 48, "num_attention_heads": 24},
    **{"linear_num_value_heads": 48, "output_gate_type": "sigmoid", "mamba_ssm_dtype": "float32"},
    **{"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4, "full_attention_interval": 4},
    **{"ple_layer_ids": [2], "ple_embed_dim": 2560, "split_ngram_parts": 128},
    **{"eos_token_id": 248044, "partial_rotary_factor": 0.25},
    **{"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25},
        **{"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    },
    "mtp": {
        **{"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1},
        **{"mtp_use_hidden_state_from_layer": None, "rope_theta": 10**7},
    },
}
DEEPSEEK_FLASH = {
    **{"qk_rope_head_dim": 64, "num_hash_layers": 3, "topk_method": "noaux_tc"},
    **{"expert_dtype": "fp4", "dspark_block_size": 5, "dspark_target_layer_ids": [40, 41, 42]},
    **{"dspark_markov_rank": 256, "dspark_noise_token_id": 128799},
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {
        **{"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
        **{"beta_fast": 32, "beta_slow": 1},
    },
}
GLM_FLASH = {
    **{"first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "moe_router_dtype": "float32"},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "mhc": True, "mla_use_nope": True},
    **{"index_kpool": 4, "index_kpool_compress": True, "index_share_for_mtp_iteration": True},
    **{"indexer_rope_interleave": True, "head_dim": 0, "qk_head_dim": 256},
    "layer_types": ((["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 12)[:45],
    "linear_attn_config": {
        **{"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
        "kda_layers": [layer for layer in range(45) if layer % 4 != 3],
        "full_attn_layers": list(range(3, 45, 4)),
    },
}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """Each row's checkpoint, beside its GGUF file."""

    @functools.cache
    def make(name):
        source = ROWS[name].make(ROWS[name], tmp_path_factory.mktemp("streams") / "source")
        write_gguf(source)
        return source

    return make


def read(config):
    return read_config(Checkpoint("my-model", Path("my-model"), config, {}, {}, {}, ()))


def text_part(config):
    return config.get("text_config", config)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (QWEN, QWEN_FLASH),
        (DEEPSEEK, DEEPSEEK_FLASH),
        ("glm5_next_text", GLM_FLASH),
        ("glm5_next_text", {"index_topk_freq": 3, "index_skip_topk_offset": 4}),
        ("glm5_next_text", {"index_topk_pattern": "SSSF" * 11 + "S"}),
        ("glm5_next_text", {"linear_attn_config": {"gate_lower_bound": None, "head_dim": 64}}),
        ("glm5_next_text", {"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}),
    ],
)
def test_a_makers_config_fits_and_means_what_transformers_takes_it_to(kind, config):
    c = read({"model_type": kind, "auto_map": {"AutoModel": "own.Own"}, **config})
    c.graph, c.longest = c.table.graph(c), c.max_seq_len
    assert list(differences(c)) == []
    theirs = transformers.AutoConfig.for_model(kind, **copy.deepcopy(config)).to_dict()
    theirs.pop("linear_attn_config", None)  # which it has put into keys of its own
    assert c.entries() == read(theirs).entries()


def test_the_published_table_has_its_published_height():
    assert read({"model_type": QWEN, **QWEN_FLASH}).ngrams.rows == 128 * 2_500_012


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (QWEN, {"output_gate_type": None}, "output_gate_type"),
        (QWEN, {"norm_topk_prob": False}, "norm_topk_prob"),
        (QWEN, {"indexer_compress_ratio": 1}, "indexer_compress_ratio"),
        (QWEN, {"ple_layer_ids": [1, 3]}, "several layers"),
        (QWEN, {"ple_embed_dim": 128}, "ple_embed_dim"),
        (QWEN, {"ple_conv_kernel_size": 1}, "ple_conv_kernel_size"),
        (DEEPSEEK, {"hc_mult": 2}, "4 streams"),
        (DEEPSEEK, {"scoring_func": "sigmoid"}, "sqrtsoftplus"),
        (DEEPSEEK, {"compress_rate_hca": 8}, "compress_rate_hca"),
        (DEEPSEEK, {"index_head_dim": 32}, "multiple of 64"),
        (DEEPSEEK, {"head_dim": 64}, "equal to head_dim"),
        (DEEPSEEK, {"layer_types": ["sliding_attention"] * 3}, "none has an indexer"),
        (DEEPSEEK, {"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "after others"),
        (GLM, {"linear_num_heads": 2}, "linear heads"),
        (GLM, {"index_kpool": 1}, "index_kpool"),
        (GLM, {"index_kpool_always_select_tail": False}, "select_tail"),
    ],
)
def test_what_llama_cpp_computes_otherwise_is_refused(source_of, name, changes, reason):
    checkpoint = opened(source_of(name))
    text_part(checkpoint.config).update(changes)
    with pytest.raises(WrongTarget, match=reason):
        draft_of(checkpoint, checkpoint.tensors)


@pytest.mark.parametrize("name", [QWEN, DEEPSEEK, GLM])
def test_transformers_own_names_give_the_same_file(source_of, name, tmp_path):
    source, other = source_of(name), without_weights(source_of(name), tmp_path / "source")
    model = getattr(transformers, ROWS[name].auto).from_pretrained(source)
    model.save_pretrained(other, save_original_format=False)
    assert weights_of(other).keys() != weights_of(source).keys()
    assert write_gguf(other).read_bytes() == source.with_name("model.gguf").read_bytes()


def as_deepseek_publishes(source, folder):
    """With FP4 experts, FP8 in attention, bare names and an MTP layer. And its values as floats."""
    random, packed, floats = torch.Generator().manual_seed(0), {}, weights_of(source)
    for saved, weight in sorted(floats.items()):
        name = saved.removeprefix("model.").replace("hc_head.hc_", "hc_head_")
        name = name.replace("embed_tokens", "embed").replace(".attn.norm.", ".attn.kv_norm.")
        scale, packed[name] = name.replace(".weight", ".scale"), weight
        if ".experts." in name:
            codes = torch.randint(16, weight.shape, generator=random)
            powers = torch.randint(-7, -4, (len(weight), weight.shape[1] // 32), generator=random)
            packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
            floats[saved] = E2M1[codes] * (2.0**powers).repeat_interleave(32, 1)
        elif re.search(r"wq_|wo_|attn\.wkv|shared_experts", name):
            powers = torch.full([-(-size // 128) for size in weight.shape], -10)
            packed[name] = (weight * 2**10).to(torch.float8_e4m3fn)
            floats[saved] = packed[name].float() / 2**10
        else:
            continue
        packed[scale] = (powers + 127).byte().view(torch.float8_e8m0fnu)
    packed["mtp.0.hc_head_fn"] = packed["hc_head_fn"] + 1
    published = with_weights(source, folder / "published" / "source", packed)
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_json(published / "config.json", lambda config: config.update(quantization_config=scheme))
    return published, with_weights(source, folder / "floats" / "source", floats)


def test_deepseeks_fp4_experts_stay_as_they_are(source_of, tmp_path, monkeypatch, capfd):
    published, floats = as_deepseek_publishes(source_of(DEEPSEEK), tmp_path)
    ours, theirs = tensors_of(write_gguf(published)), tensors_of(write_gguf(floats))
    assert "MTP layers (mtp.)" in capfd.readouterr().err
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        values = (
            gguf.dequantize(tensor.data, tensor.tensor_type) if "_exps" in name else tensor.data
        )
        np.testing.assert_array_equal(values, theirs[name].data, err_msg=name)

    use_judge(monkeypatch, "current")
    document = verified(tmp_path, "model.gguf", source=published, dtype="q4_k_m")
    assert set(statuses(document).values()) == {"passed"}, document
    stored = tensors_of(tmp_path / "output" / "model.gguf")
    assert {t.tensor_type.name for name, t in stored.items() if "_exps" in name} == {"MXFP4"}


def test_a_token_sent_to_an_expert_that_is_not_there_is_refused(source_of, tmp_path):
    state = weights_of(source_of(DEEPSEEK))
    state["model.layers.0.ffn.gate.tid2eid"][-1, -1] = 4
    with pytest.raises(WeightmillError, match="tid2eid holds a number outside 0 to 3"):
        write_gguf(with_weights(source_of(DEEPSEEK), tmp_path / "source", state))


def test_a_size_to_fit_allows_for_the_table_of_experts(source_of, tmp_path):
    given = {"source": source_of(DEEPSEEK), "dtype": "fit-q4_k_m", "tensor_types": "exps=f32"}
    settings = settings_for(tmp_path, **given)
    model = source_model(Sources(settings), settings)
    named = write_pieces(tmp_path / "named.gguf", layout(model, "q4_k_m"))
    with pytest.raises(WeightmillError, match=f"allows {named.stat().st_size:,} bytes"):
        check_size(settings, model, plain_mix(model))


def test_the_shards_of_an_fp8_table_share_one_scale(source_of, tmp_path, monkeypatch):
    state, scale = weights_of(source_of(QWEN)), torch.tensor([0.0013], dtype=torch.bfloat16)
    shards = [f"{TABLE}.ngram_embedding.shard_{number}.weight" for number in range(4)]
    state |= {name: (state[name] / scale).to(torch.float8_e4m3fn) for name in shards}
    state[f"{TABLE}.ngram_embedding.weight_scale"] = scale
    source = with_weights(source_of(QWEN), tmp_path / "source", state)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(source / "config.json", lambda config: config.update(quantization_config=scheme))

    use_judge(monkeypatch, "current")
    document = verified(tmp_path, "model.gguf", source=source, dtype="f32")
    assert set(statuses(document).values()) == {"passed"}, document
    expected = torch.cat([state[name].bfloat16() * scale for name in shards]).float()
    table = tensors_of(tmp_path / "output" / "model.gguf")["per_layer_token_embd.weight"]
    np.testing.assert_array_equal(table.data, expected)


def test_the_hash_is_read_before_a_download(source_of, tmp_path, monkeypatch):
    source = source_of(QWEN)
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish("acme/tiny", source)
        fields = fields_of(build(tmp_path, "model.gguf", source="acme/tiny"))
    saved = weights_of(source)[f"{TABLE}.layer_multipliers"]
    assert fields["qwen4exp.ple.layer_multipliers"] == saved.tolist()


def test_a_missing_shard_and_a_hash_beyond_the_table_are_refused(source_of, tmp_path):
    source, state = source_of(QWEN), weights_of(source_of(QWEN))
    lacking = {name: tensor for name, tensor in state.items() if ".shard_2." not in name}
    with pytest.raises(WeightmillError, match=r"lacks \S+\.shard_2\.weight\. Its"):
        write_gguf(with_weights(source, tmp_path / "lacking", lacking))
    state[f"{TABLE}.ngram_heads_offsets"] += 128
    with pytest.raises(WeightmillError, match="does not fit its table"):
        write_gguf(with_weights(source, tmp_path / "shifted", state))


def copied(state, old, new):
    return {new + n.removeprefix(old): t + 0.01 for n, t in state.items() if n.startswith(old)}


def qwens_mtp(state):
    added = copied(state, "model.layers.1.", "mtp.layers.0.")
    added |= copied(state, "model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    for part, width in (("embedding", 256), ("hidden", 3 * 256)):
        added[f"mtp.pre_fc_norm_{part}.weight"] = torch.zeros(width)
        added[f"mtp.fc_{part}.weight"] = torch.arange(256.0 * 256).view(256, 256) + width
    return added, torch.cat([added["mtp.fc_embedding.weight"], added["mtp.fc_hidden.weight"]], 1)


def glms_mtp(state):
    start = "model.language_model.layers.3."
    added = copied(state, "model.language_model.layers.1.", start)
    added = {name: tensor for name, tensor in added.items() if ".hc_" not in name}
    added |= {f"{start}{n}.weight": torch.ones(256) for n in ("enorm", "hnorm", "shared_head.norm")}
    added[f"{start}eh_proj.weight"] = torch.arange(256.0 * 512).view(256, 512)
    return added, added[f"{start}eh_proj.weight"]


@pytest.mark.parametrize(("name", "drafter"), [(QWEN, qwens_mtp), (GLM, glms_mtp)])
def test_an_mtp_layer_is_carried_and_changes_no_logit(
    source_of, name, drafter, tmp_path, monkeypatch, capfd
):
    plain = source_of(name)
    added, joining = drafter(state := weights_of(plain))
    source = with_weights(plain, tmp_path / "source", state | added)
    edit_json(source / "config.json", lambda c: text_part(c).update(num_nextn_predict_layers=1))
    path = write_gguf(source)
    assert "MTP" not in capfd.readouterr().err
    np.testing.assert_array_equal(tensors_of(path)["blk.3.nextn.eh_proj.weight"].data, joining)
    use_judge(monkeypatch, "current")
    files = (path, plain.with_name("model.gguf"))
    np.testing.assert_array_equal(*(llama_cpp.evaluate(each, PROMPT)[1] for each in files))


def test_a_file_with_pairs_of_matrices_as_one_is_verified(source_of, tmp_path, monkeypatch):
    """As llama.cpp's converter writes them."""
    use_judge(monkeypatch, "current")
    source = source_of(QWEN)
    model = source_model(Sources(settings := settings_for(tmp_path, source=source)), settings)
    tensors = {tensor.name: tensor for tensor in model.tensors}
    for block, (joined, halves) in itertools.product(("blk.0.", "blk.2."), PAIRS.items()):
        first, second = (tensors.pop(f"{block}{half}.weight") for half in halves)
        name, shape = f"{block}{joined}.weight", (first.shape[0] + second.shape[0], first.shape[1])
        tensors[name] = replace(first, name=name, shape=shape, parts=first.parts + second.parts)

    def written():
        pieces = layout(replace(model, tensors=list(tensors.values())), "f32")
        return write_pieces(tmp_path / "joined.gguf", pieces)

    def faults():
        return checked(tmp_path, "model.gguf", "tensors", written(), source=source).reason

    files = (written(), source.with_name("model.gguf"))
    np.testing.assert_allclose(*(llama_cpp.evaluate(each, PROMPT)[1] for each in files), atol=1e-4)
    assert not faults()
    pair = tensors["blk.0.ssm_beta_alpha.weight"]
    tensors[pair.name] = replace(pair, parts=pair.parts[::-1])
    assert pair.name in faults()


def test_vllms_ignored_modules_have_transformers_names_too(source_of, tmp_path):
    document = verified(tmp_path, "vllm", source=source_of(DEEPSEEK))
    assert set(statuses(document).values()) == {"passed"}, document


def test_ties_in_an_indexers_scores_fail_no_right_file(tmp_path, monkeypatch):
    use_judge(monkeypatch, "current")
    row = ROWS[DEEPSEEK]
    row = replace(row, config=row.config | {"index_n_heads": 2, "index_topk": 4})
    source = row.make(row, tmp_path / "source")
    right = write_gguf(source)
    assert checked(tmp_path, "model.gguf", "logits", right, source=source).status == "passed"
    changes = {"deepseek4.attention.sliding_window": 4}
    wrong = rewrite_gguf(right, tmp_path / "wrong.gguf", **changes)
    assert checked(tmp_path, "model.gguf", "logits", wrong, source=source).status == "failed"
