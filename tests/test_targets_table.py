"""Every cell of the table in docs/targets.md is laid out, or refused as the wrong target."""

import re
from dataclasses import replace
from importlib import import_module

import pytest
from family_rows import all_rows
from models import CONFIGS, END, tiny_model
from support import ROOT, build, settings_for
from whisper_models import tiny_whisper

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.inputs import Sources
from weightmill.losses import accepting
from weightmill.models.reading.registry import FAMILIES
from weightmill.targets import TARGETS

OTHERS = {"stablelm": {}, "phimoe": {"num_local_experts": 4, "num_experts_per_tok": 2}}
# The first row of each family is its usual form.
ROWS = {row.model_type.replace("-", "_"): row for row in reversed(all_rows().values())}
# Where that row differs from the published models in a way that mlx-lm cannot follow.
PUBLISHED = {"gpt_neox": {"intermediate_size": 1024}, "granitemoehybrid": {"mamba_n_groups": 1}}
ROWS |= {
    name: replace(ROWS[name], config=ROWS[name].config | config)
    for name, config in PUBLISHED.items()
}


# The others follow model.gguf, or take any checkpoint.
LISTED = (
    "model.gguf",
    "mmproj.gguf",
    "model.pap",
    "model.ncnn.bin",
    "ggml-model.bin",
    "experts",
    "mlx",
)


def table():
    """model_type -> the listed targets that the page says it gives."""
    page = (ROOT / "docs" / "targets.md").read_text().partition("\n## ")[0]
    _, _, *rows = (line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\|.*", page))
    return {
        model_type.replace("-", "_"): set(re.findall("`(.+?)`", targets))
        for types, targets in rows
        for model_type in re.findall("`(.+?)`", types)
    }


def checkpoint(model_type, folder):
    if model_type == "whisper":
        return tiny_whisper(folder)
    if model_type in CONFIGS:
        return tiny_model(model_type, folder)
    if model_type in OTHERS:
        return tiny_model(model_type, folder, **CONFIGS["llama"], **OTHERS[model_type])
    source = ROWS[model_type].make(ROWS[model_type], folder)
    if model_type == "mistral3":  # whose projector needs this token
        for path in source.glob("tokenizer*.json"):
            path.write_text(path.read_text().replace(END, "[IMG_BREAK]"))
    return source


def gives(source, target):
    # The small models' widths do not all divide by 64.
    settings = settings_for(source.parent, source=source, expert_group_size=32)
    try:
        with accepting(()):
            import_module(TARGETS[target].module).describe(Sources(settings), settings)
    except WeightmillError as refusal:
        assert isinstance(refusal, WrongTarget) or "accept=" in str(refusal)
        return False
    return True


def test_the_table_has_every_family():
    assert table().keys() == {*FAMILIES, "whisper", *OTHERS}


@pytest.mark.parametrize("model_type", table())
def test_each_row_is_true(tmp_path, model_type):
    source = checkpoint(model_type, tmp_path / "source")
    assert {target for target in LISTED if gives(source, target)} == table()[model_type]
    assert gives(source, "bf16")


@pytest.mark.parametrize("model_type", ["qwen3", "bert", "stablelm"])
def test_a_refusal_offers_what_the_source_gives(tmp_path, model_type):
    with pytest.raises(WrongTarget) as refusal:
        build(tmp_path, "ggml-model.bin", source=checkpoint(model_type, tmp_path / "source"))
    offered = re.search(r"can give: (.+)\.$", str(refusal.value))[1].split(", ")
    assert set(offered).intersection(LISTED) == table()[model_type]


def test_a_pap_file_gives_its_familys_file_targets(tmp_path):
    pap = build(tmp_path / "first", "model.pap", source=checkpoint("qwen3", tmp_path / "source"))
    assert {target for target in LISTED if gives(pap, target)} == table()["qwen3"] - {"mlx"}
