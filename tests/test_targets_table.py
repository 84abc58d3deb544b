"""Every cell of the table in docs/targets.md is built, or is refused as the wrong target."""

import re
import shutil

import pytest
from models import CONFIGS, TOKENS, tiny_model
from safetensors import safe_open
from support import ROOT, build
from whisper_models import tiny_whisper

from weightmill.errors import WrongTarget
from weightmill.models.reading.registry import FAMILIES
from weightmill.targets import TARGETS

OTHERS = {
    "phi": {},
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 64,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
}


def table():
    """model_type -> target -> whether the page says that it builds."""
    page = (ROOT / "docs" / "targets.md").read_text().partition("\n## ")[0]
    head, _, *rows = (line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\|.*", page))
    return {
        re.search("`(.+)`", row[1])[1]: {
            target: {"yes": True, "no": False}[cell]
            for column, cell in zip(head[2:], row[2:], strict=True)
            for target in re.findall("`(.+?)`", column)
        }
        for row in rows
    }


def checkpoint(model_type, folder):
    if model_type == "whisper":
        return tiny_whisper(folder, vocab_size=TOKENS)
    if model_type in FAMILIES:
        return tiny_model(model_type, folder)
    from transformers import AutoConfig, AutoModelForCausalLM

    tiny_model("llama", folder)  # for its tokenizer
    sizes = {**CONFIGS["llama"], **OTHERS[model_type], "vocab_size": TOKENS}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes)).save_pretrained(
        folder
    )
    return folder


def attempt(folder, target, **settings):
    """The targets that a refusal offers instead, or None if it builds."""
    try:
        assert build(folder, target, **settings).exists()
    except WrongTarget as refusal:
        return set(re.search(r"can give: (.+)\.$", str(refusal))[1].split(", "))
    return None


def test_the_table_has_every_family_and_target():
    assert table().keys() == {*FAMILIES, "whisper", *OTHERS}
    assert all(row.keys() == TARGETS.keys() for row in table().values())


@pytest.mark.parametrize("model_type", table())
def test_each_cell_is_true(tmp_path, model_type):
    source = checkpoint(model_type, tmp_path / "source")
    with safe_open(source / "model.safetensors", "numpy") as file:
        prefix = max(file.keys()).rpartition(".")[0]
    quantized = shutil.copytree(source, tmp_path / "quantized")
    settings = {"source": source, "quantized": quantized, "mtp_prefix": prefix}
    settings["expert_group_size"] = 32  # The small models' widths do not all divide by 64.

    row = table()[model_type]
    offers = {target: attempt(tmp_path, target, **settings) for target in row}
    possible = {target for target in row if row[target]}
    assert offers == {target: None if row[target] else possible for target in row}


def test_a_pap_file_gives_its_familys_file_targets(tmp_path):
    pap = build(tmp_path / "first", "model.pap", source=checkpoint("qwen3", tmp_path / "source"))
    row = table()["qwen3"]
    built = {target for target in row if attempt(tmp_path, target, source=pap) is None}
    assert built == {target for target in row if row[target] and not TARGETS[target].is_folder}
