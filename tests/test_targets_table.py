"""Every cell of the table in docs/targets.md is built, or is refused as the wrong target."""

import re
import shutil
from dataclasses import replace

import pytest
from family_rows import all_rows
from models import CONFIGS, tiny_model
from safetensors import safe_open
from support import ROOT, build
from whisper_models import tiny_whisper

from weightmill.errors import WrongTarget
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


def table():
    """model_type -> target -> whether the page says that it builds."""
    page = (ROOT / "docs" / "targets.md").read_text().partition("\n## ")[0]
    head, _, *rows = (line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\|.*", page))
    return {
        model_type.replace("-", "_"): {
            target: {"yes": True, "no": False}[cell]
            for column, cell in zip(head[2:], row[2:], strict=True)
            for target in re.findall("`(.+?)`", column)
        }
        for row in rows
        for model_type in re.findall("`(.+?)`", row[1])
    }


def checkpoint(model_type, folder):
    if model_type == "whisper":
        return tiny_whisper(folder)
    if model_type in CONFIGS:
        return tiny_model(model_type, folder)
    if model_type in OTHERS:
        return tiny_model(model_type, folder, **CONFIGS["llama"], **OTHERS[model_type])
    return ROWS[model_type].make(ROWS[model_type], folder)


def attempt(folder, target, **settings):
    """The targets that a refusal offers instead, or None if it builds."""
    try:
        assert build(folder, target, **settings).exists()
    except WrongTarget as refusal:
        return set(re.search(r"can give: (.+)\.$", str(refusal))[1].split(", "))
    return None


def offers_of(model_type, folder, targets):
    source = checkpoint(model_type, folder / "source")
    with safe_open(next(source.glob("*.safetensors")), "numpy") as file:
        prefix = max(name for name in file.keys() if "." in name).rpartition(".")[0]  # noqa: SIM118
    quantized = shutil.copytree(source, folder / "quantized")
    settings = {"source": source, "quantized": quantized, "mtp_prefix": prefix}
    settings["expert_group_size"] = 32  # The small models' widths do not all divide by 64.
    return {target: attempt(folder, target, **settings) for target in targets}


def test_the_table_has_every_family_and_target():
    assert table().keys() == {*FAMILIES, "whisper", *OTHERS}
    # These follow model.gguf, or take any checkpoint that transformers loads.
    targets = TARGETS.keys() - {"imatrix.gguf", "release", "adapter.gguf", "calibration", "vllm"}
    assert all(row.keys() == targets for row in table().values())


@pytest.mark.parametrize("model_type", table())
def test_each_cell_is_true(tmp_path, model_type):
    row = table()[model_type]
    possible = {target for target in row if row[target]}
    expected = {target: None if row[target] else possible for target in row}
    offers = offers_of(model_type, tmp_path, row)
    assert {target: each and each & row.keys() for target, each in offers.items()} == expected


def test_a_pap_file_gives_its_familys_file_targets(tmp_path):
    pap = build(tmp_path / "first", "model.pap", source=checkpoint("qwen3", tmp_path / "source"))
    row = table()["qwen3"]
    built = {target for target in row if attempt(tmp_path, target, source=pap) is None}
    assert built == {target for target in row if row[target] and not TARGETS[target].is_folder}
