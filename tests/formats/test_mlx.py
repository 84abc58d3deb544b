"""output/mlx, held to mlx_lm.convert, and run in mlx-lm beside transformers."""

import copy
import functools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from family_rows import Row, all_rows
from mlx_folders import (
    config_of,
    converted,
    differing,
    mlx_logits,
    stored,
    with_config,
    with_tensors,
)
from models import CONFIGS, NATIVE, reference_logits
from planting import check, edit_json, edit_shard, failed, in_fp8, judge, statuses
from support import build, snakemake, weightmill

from weightmill.comparison.changes import compare
from weightmill.comparison.summary import summarise
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.mlx import write
from weightmill.models.reading.registry import FAMILIES, load_family

IDS = range(3, 243, 6)
GELU = ("gemma", "gpt_neox")  # mlx-lm has the other kind of it than transformers
ROWS = {name: Row(name, spread=0.15) for name in CONFIGS} | all_rows()


def changed(name, **config):
    return replace(ROWS[name], config={**ROWS[name].config, **config})


LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "attention_factor": 1.5}
ROWS |= {
    "narrow gpt_neox": ROWS["gpt_neox"],
    "grouped granitemoehybrid": ROWS["granitemoehybrid"],
    "gpt_neox": changed("gpt_neox", intermediate_size=1024),
    "granitemoehybrid": changed("granitemoehybrid", mamba_n_groups=1),
    "granitemoehybrid without experts": changed(
        "granitemoehybrid without experts, rotating", mamba_n_groups=1
    ),
    "llama 3, tied": changed("llama", rope_parameters=LLAMA3, tie_word_embeddings=True),
    "mistral with a window": changed("mistral", sliding_window=64),
    "mistral with one window": changed(
        "mistral", sliding_window=16, layer_types=["sliding_attention", "full_attention"]
    ),
    "qwen2 with a factor on attention": changed("qwen2", rope_parameters=YARN),
    "qwen3_moe with YaRN": changed("qwen3_moe", rope_parameters=YARN),
    "untied gemma": changed("gemma", tie_word_embeddings=False),
}
# One of each family, and those that take another way through the code.
CONVERTED = [
    *("llama", "mistral", "ministral3", "mistral3", "qwen2", "qwen3", "qwen3_vl", "gpt2"),
    *("gpt_neox", "gemma", "gemma2 within its window", "gemma3_text", "gemma3 nested"),
    *("gemma4_text", "gemma4_text with experts", "gemma4", "phi3 beyond its first context"),
    *("olmo2", "olmo3", "smollm3", "granite", "granitemoe", "granitemoehybrid"),
    *("granitemoehybrid without experts", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe", "deepseek_v2", "deepseek_v3"),
    *("glm4_moe", "glm4_moe_lite", "lfm2", "lfm2_moe", "mistral3 around ministral3"),
]
# mlx_lm.convert cannot read these, or they differ only in their config.
RUN = [
    *("gpt_oss", "mistral_consolidated", "deepseek_v3 without mscale", "llama 3, tied"),
    *("mistral with a window", "qwen2 with a factor on attention", "gemma3_text with no window"),
    *("mistral with one window", "phi3", "phi3 as Phi-4-mini"),
]
CONVERTED += [name for name, row in ROWS.items() if row.mlx == "converted"]
RUN += [name for name, row in ROWS.items() if row.mlx == "run"]
REFUSED = {
    NATIVE: "no model for",
    "bert": "no model for",
    "smolvlm": "no model for",
    "qwen3 reranker with a score": "made to rerank",
    "untied gemma": "head of its own",
    "narrow gpt_neox": "intermediate_size",
    "grouped granitemoehybrid": "mamba_n_groups",
    "qwen3_moe with YaRN": "yarn rotary scaling",
    "gemma3_text untied, capped": "capped logits",
    "gpt_oss without windows or biases": "without biases",
    "deepseek_v3 with unequal mscales and split pairs": "rotary pairs",
}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    """Each row's checkpoint, which the tests share and must not change."""

    @functools.cache
    def make(name):
        return ROWS[name].make(ROWS[name], tmp_path_factory.mktemp("mlx") / "source")

    return make


def as_published(tensors):
    """mlx_lm.convert reads GPT-2 only without its prefix, and Qwen3.5's experts only fused."""
    tensors = {name.removeprefix("transformer."): each for name, each in tensors.items()}
    is_qwen3_5 = any("in_proj_qkv." in name for name in tensors)
    for first in [n for n in tensors if is_qwen3_5 and n.endswith("experts.0.up_proj.weight")]:
        block = first.removesuffix("0.up_proj.weight")
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{block}{number}.{matrix}_proj.weight") for number in range(4)]
            )
            for matrix in ("gate", "up", "down")
        )
        tensors |= {f"{block}gate_up_proj": torch.cat([gate, up], 1), f"{block}down_proj": down}
    return tensors


def cast(dtype):
    return lambda tensors: {name: each.to(dtype) for name, each in tensors.items()}


def assert_as_converted(source, folder, bits=4, group_size=64, twin=None, **settings):
    """mlx_lm.convert gets our config, because it refuses or misreads many of transformers 5."""
    floats = build(folder / "floats", "mlx", source=source, mlx_bits=16, **settings)
    ours = build(folder, "mlx", source=source, mlx_bits=bits, mlx_group_size=group_size, **settings)
    plain = with_tensors(twin or source, folder / "published", as_published)
    theirs = converted(plain, folder / "theirs", bits, group_size, config_of(floats))
    assert differing(ours, theirs) == []
    assert config_of(ours) == config_of(theirs)
    return ours, theirs


def nested_in(table):
    return [table.text_type] if hasattr(table, "text_type") else []


def test_every_family_has_a_row():
    rows = [ROWS[name] for name in (*CONVERTED, *RUN)]
    tables = {name: load_family(name) for name in FAMILIES}
    proved = {row.model_type.replace("-", "_") for row in rows}
    proved |= {inner for name in proved for inner in nested_in(tables[name])}
    assert proved >= {name for name, table in tables.items() if getattr(table, "mlx", None)}


@pytest.mark.parametrize("name", CONVERTED)
def test_the_folder_is_that_of_mlx_lm_convert(source_of, name, tmp_path):
    source = with_tensors(source_of(name), tmp_path / "source", cast(torch.bfloat16))
    ours, theirs = assert_as_converted(source, tmp_path)
    logits = mlx_logits(ours, IDS[:4])
    assert np.isfinite(logits).all()
    np.testing.assert_array_equal(logits, mlx_logits(theirs, IDS[:4]))


@pytest.mark.parametrize("name", CONVERTED + RUN)
def test_mlx_lm_computes_what_transformers_does(source_of, name, tmp_path):
    source = source_of(name)
    ours = mlx_logits(
        build(tmp_path, "mlx", source=source, mlx_bits=16, **ROWS[name].settings), IDS
    )
    twin = source.with_name("twin") if source.with_name("twin").exists() else source
    theirs = reference_logits(twin, IDS, auto=ROWS[name].auto)
    assert np.abs(ours - theirs).max() < theirs.std() * (
        5e-3 if name in GELU else ROWS[name].mlx_tolerance
    )


@pytest.mark.parametrize("name", ["llama", "qwen3", "mixtral", "olmo2", "mistral3", "lfm2_moe"])
def test_a_config_that_mlx_lm_reads_well_gains_nothing(source_of, name, tmp_path):
    source = shutil.copytree(source_of(name), tmp_path / "source")
    edit_json(source / "generation_config.json", lambda c: c.update(eos_token_id=[0, 7]))
    ours = build(tmp_path, "mlx", source=source)
    assert config_of(ours) == config_of(converted(source, tmp_path / "theirs"))
    assert config_of(ours)["eos_token_id"] == [0, 7]


@pytest.mark.parametrize(
    ("bits", "group_size", "saved", "declared"),
    [
        (2, 32, torch.float16, ...),
        (3, 128, torch.float32, ...),
        (4, 32, torch.float32, "bfloat16"),
        (5, 64, torch.bfloat16, "float16"),
        (6, 128, torch.float16, "float32"),
        (8, 32, torch.float32, "float16"),
        (16, 64, torch.float32, "bfloat16"),
        (16, 64, torch.bfloat16, "float32"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "deepseek_v3"])
def test_bits_groups_and_types(source_of, name, bits, group_size, saved, declared, tmp_path):
    source = with_tensors(source_of(name), tmp_path / "source", cast(saved))
    assert_as_converted(with_config(source, torch_dtype=declared), tmp_path, bits, group_size)


@pytest.mark.parametrize("bits", [4, 16])
def test_mxfp4_experts_stay_as_they_are(source_of, bits, tmp_path):
    def pack(tensors):
        options = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
        for key in [key for key in tensors if key.endswith("_proj")]:
            count, cols, rows = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(256, (count, rows, cols // 32, 16), **options)
            tensors[f"{key}_scales"] = torch.randint(118, 123, (count, rows, cols // 32), **options)
        return tensors

    source = with_tensors(source_of("gpt_oss"), tmp_path / "source", pack)
    scheme = {"quant_method": "mxfp4"}
    with_config(source, quantization_config=scheme)
    ours = build(tmp_path, "mlx", source=source, mlx_bits=bits)
    plain = config_of(ours) | {"quantization_config": scheme}
    del plain["quantization"]
    theirs = converted(source, tmp_path / "theirs", bits, config=plain)
    assert differing(ours, theirs) == []
    assert config_of(ours) == config_of(theirs)
    assert set(statuses(judge(tmp_path, "mlx", source=source, mlx_bits=bits)).values()) == {
        "passed"
    }


def test_fp8_and_mtp_layers(source_of, tmp_path, capsys):
    def with_mtp(tensors):
        last = {n: t.clone() for n, t in tensors.items() if ".layers.2." in n}
        return tensors | {name.replace(".2.", ".3.", 1): each for name, each in last.items()}

    deeper = with_tensors(source_of("glm4_moe_lite"), tmp_path / "deeper", with_mtp)
    source = in_fp8(with_config(deeper, num_nextn_predict_layers=1), tmp_path / "fp8")
    wide = build(tmp_path / "wide", "bf16", source=source)
    assert_as_converted(source, tmp_path, twin=wide)
    assert "MTP layers" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_lora_gives_the_folder_of_the_merged_model(source_of, name, tmp_path):
    import peft
    import transformers

    source = with_tensors(source_of(name), tmp_path / "source", cast(torch.bfloat16))
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    options = {"r": 4, "init_lora_weights": False, **ROWS[name].lora}
    peft.get_peft_model(base, peft.LoraConfig(**options)).save_pretrained(tmp_path / "adapter")
    settings = {"source": source, "adapter": tmp_path / "adapter"}
    merged = build(tmp_path / "merged", "bf16", **settings)
    ours, _ = assert_as_converted(folder=tmp_path, bits=8, twin=merged, **settings)
    assert differing(ours, build(tmp_path / "base", "mlx", source=source, mlx_bits=8))
    assert not failed(judge(tmp_path, "mlx", mlx_bits=8, **settings))


def test_shards_and_bands_change_no_tensor(source_of, tmp_path, monkeypatch):
    whole = build(tmp_path / "whole", "mlx", source=source_of("granitemoe"))
    monkeypatch.setattr(write, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(write, "BAND_VALUES", 3000)
    cut = build(tmp_path, "mlx", source=source_of("granitemoe"))
    assert len(list(cut.glob("model-0000?-of-*.safetensors"))) > 2
    assert stored(cut) == stored(whole)
    np.testing.assert_array_equal(mlx_logits(cut, IDS[:4]), mlx_logits(whole, IDS[:4]))


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_what_mlx_lm_cannot_compute_is_refused(source_of, name, cause, tmp_path):
    with pytest.raises(WrongTarget, match=cause):
        build(tmp_path, "mlx", source=source_of(name))


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("gemma2", "only up to 16 tokens"),
        ("phi3", "context of 512 tokens"),
        ("llama", "stay in floats"),
        ("mistral with a window", "only up to 64 tokens"),
    ],
)
def test_what_mlx_lm_leaves_out_is_warned_of(source_of, name, warning, tmp_path, capsys):
    build(tmp_path, "mlx", source=source_of(name))
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_damaged_source_is_refused_by_its_tensor(source_of, name, tmp_path):
    key = "model.layers.1.self_attn.o_proj.weight"
    damages = {
        "lacks": lambda tensors: {n: t for n, t in tensors.items() if n != key},
        "the shape is": lambda tensors: tensors | {key: tensors[key][1:]},
        "NaN": lambda tensors: tensors | {key: tensors[key] * torch.nan},
    }
    for number, (cause, damage) in enumerate(damages.items()):
        with pytest.raises(WeightmillError, match=cause) as refusal:
            build(
                tmp_path,
                "mlx",
                source=with_tensors(source_of(name), tmp_path / str(number), damage),
            )
        assert key in str(refusal.value)


def test_a_ramp_that_mlx_lm_would_round_is_refused(source_of, tmp_path):
    source = shutil.copytree(source_of("qwen3"), tmp_path / "source")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    with_config(source, rope_parameters={**yarn, "rope_theta": 1e4, "truncate": False})
    with pytest.raises(WeightmillError, match=r"truncate=false.*accept=runtime_limits"):
        build(tmp_path, "mlx", source=source)
    assert build(tmp_path, "mlx", source=source, accept="runtime_limits").is_dir()


def test_small_files_are_carried_and_code_is_not(source_of, tmp_path):
    source = shutil.copytree(source_of("llama"), tmp_path / "source")
    for name in ("modeling_own.py", "chat_template.jinja", "LICENSE"):
        (source / name).write_text("{{ messages }}")
    with_config(source, auto_map={"AutoModel": "modeling_own.Own"}, model_file="modeling_own.py")
    ours = build(tmp_path, "mlx", source=source)
    copies = {"LICENSE", "chat_template.jinja", "generation_config.json"}
    copies |= {"tokenizer.json", "tokenizer_config.json"}
    made = {
        "README.md",
        "config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "SHA256SUMS",
    }
    assert {path.name for path in ours.iterdir() if path.name[0] != "."} == copies | made
    assert all((ours / name).read_bytes() == (source / name).read_bytes() for name in copies)
    assert not {"auto_map", "model_file"} & config_of(ours).keys()


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *(("llama", bits) for bits in (2, 3, 4, 8, 16)),
        *((name, 6) for name in ("gpt2", "gemma2", "gemma3 nested", "deepseek_v3", "qwen3_5_moe")),
    ],
)
def test_verification_passes(source_of, name, bits, tmp_path):
    build(tmp_path, "mlx", source=source_of(name), mlx_bits=bits)
    document = judge(tmp_path, "mlx", source=source_of(name), mlx_bits=bits)
    assert set(statuses(document).values()) == {"passed"}, document


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_loss_that_rounding_alone_causes_is_only_measured(source_of, name, tmp_path):
    def sharpen(tensors):
        return tensors | {"lm_head.weight": 30 * tensors["lm_head.weight"]}

    settings = {
        "source": with_tensors(source_of(name), tmp_path / "source", sharpen),
        "mlx_bits": 2,
    }
    ours = build(tmp_path, "mlx", **settings)
    document = judge(tmp_path, "mlx", **settings)
    assert not failed(document)
    figures = check(document, "logits")["figures"]
    assert figures["unquantised"]["typical_error"] < 0.02 < figures["typical_error"]
    edit_json(ours / "config.json", lambda c: c.update(rope_theta=10))
    assert "logits" in failed(judge(tmp_path, "mlx", **settings))


def test_subnormal_scales_pass_verification(source_of, tmp_path):
    def shrink(tensors):
        return {n: (t * 1e-4 if "q_proj" in n else t).half() for n, t in tensors.items()}

    source = with_tensors(source_of("llama"), tmp_path / "source", shrink)
    assert_as_converted(source, tmp_path, bits=8)
    assert not failed(judge(tmp_path, "mlx", source=source, mlx_bits=8))


def swap_experts(tensors):
    for name in [name for name in tensors if "layers.1.block_sparse_moe.switch_mlp.up" in name]:
        tensors[name] = tensors[name].view(torch.int32).flip(0).view(tensors[name].dtype)


def test_verification_finds_planted_faults(source_of, tmp_path):
    settings = {"source": source_of("granitemoe"), "mlx_bits": 8}
    ours = build(tmp_path, "mlx", **settings)
    assert failed(judge(tmp_path, "mlx", **settings | {"mlx_bits": 6})) == {"configuration"}
    config = copy.deepcopy(config_of(ours))
    edit_json(ours / "config.json", lambda c: c.update(rope_theta=10))
    assert failed(judge(tmp_path, "mlx", **settings)) == {"checksums", "configuration", "logits"}
    edit_json(ours / "config.json", lambda c: c.update(config))
    edit_json(ours / "tokenizer_config.json", lambda c: c.update(eos_token="a"))
    edit_shard(ours / "model.safetensors", swap_experts)
    document = judge(tmp_path, "mlx", **settings)
    assert failed(document) == {"checksums", "vocabulary", "tensors"}
    assert "layers.1.block_sparse_moe.switch_mlp.up_proj" in check(document, "tensors")["reason"]


def test_the_workflow_and_the_command_line(source_of, tmp_path):
    source = source_of("mixtral")
    snakemake(tmp_path, "output/mlx", source=source, mlx_bits=6)
    provenance = json.loads((tmp_path / "output/mlx.provenance.json").read_text())
    assert provenance["settings"]["mlx_bits"] == 6
    theirs = converted(source, tmp_path / "theirs", 6)
    assert differing(tmp_path / "output/mlx", theirs) == []
    assert "passed every check" in weightmill(tmp_path, "verify", theirs, "--source", source).text


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5"])
def test_inspect_and_diff(source_of, name, tmp_path):
    source = source_of(name)
    exact, fine, coarse = (
        str(build(tmp_path / str(bits), "mlx", source=source, mlx_bits=bits)) for bits in (16, 8, 4)
    )
    summary = summarise(coarse, tmp_path, with_targets=True)
    assert summary["format"] == "mlx"
    assert {"affine4", "f32"} <= summary["encodings"].keys()
    assert summary["elements"] == summarise(exact, tmp_path, with_targets=False)["elements"]
    assert "mlx" in summarise(str(source), tmp_path, with_targets=True)["targets"]
    assert compare(str(source), exact, tmp_path)["same"]
    assert compare(coarse, coarse, tmp_path)["same"]
    for first in (str(source), exact):
        near, far = (compare(first, each, tmp_path) for each in (fine, coarse))
        assert not any((far["added"], far["removed"]))
        assert 0 < near["relative_change"] < 0.01 < far["relative_change"] < 0.1
    assert any(
        re.match("quantization.*bits", row["name"])
        for row in compare(fine, coarse, tmp_path)["settings"]
    )


def test_diff_with_another_format(source_of, tmp_path):
    mlx = build(tmp_path, "mlx", source=source_of("qwen3_moe"), mlx_bits=8)
    gguf = build(tmp_path, "model.gguf", source=source_of("qwen3_moe"), dtype="f32")
    found = compare(str(gguf), str(mlx), tmp_path)
    assert not any((found["added"], found["removed"], found["tokens"]))
    assert 0 < found["relative_change"] < 0.01
