"""Packed sources and what trainers leave behind verify, each against a reference of its own."""

import functools

import pytest
from adapters import tiny_adapter
from models import tiny_model
from packed_models import PACKINGS, repacked
from planting import check, checked, edit_shard, edited, statuses, verified
from support import build, settings_for

from weightmill.tensors.recipes import coded
from weightmill.verification.packings import by_library, check_widening
from weightmill.verification.source import Rederived


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    clean = tiny_model("llama", root / "clean", **sizes)

    @functools.cache
    def make(kind):
        if kind != "clean":
            repacked(clean, root / kind, *PACKINGS[kind])
        return root / kind

    return make


@pytest.mark.parametrize(
    "kind", [name for name in PACKINGS if not name.startswith(("gptq", "awq", "auto-round"))]
)
def test_the_widening_is_held_to_the_sources_library(tmp_path, packed, kind, monkeypatch):
    sources = Rederived(settings_for(tmp_path, source=packed(kind)))
    sources.weights(sources.source)
    samples = by_library(sources.packed, sources.source.tensors)
    honest = check_widening(samples)
    assert (honest.faults, honest.figures["tensors"]) == ([], 4)
    widen = coded.as_float32
    monkeypatch.setattr(coded, "as_float32", lambda values: widen(values) * 1.01)
    assert len(check_widening(samples).faults) == 4


@pytest.mark.parametrize(
    ("kind", "target", "settings"),
    [
        ("gptq4-sym", "model.gguf", {"dtype": "q4_0"}),
        ("awq", "model.gguf", {"dtype": "q4_1"}),
        ("w8a16", "model.gguf", {"dtype": "q8"}),
        ("nvfp4", "model.gguf", {"dtype": "q5_0"}),
        ("mlx4", "mlx", {"mlx_bits": 8}),
        ("w4a16", "mlx", {}),
        ("int8", "bf16", {}),
    ],
)
def test_kept_and_rounded_codes_pass_as_their_source_alone(
    tmp_path, packed, kind, target, settings
):
    build(tmp_path, target, source=packed(kind), **settings)
    assert checked(tmp_path, target, "tensors", source=packed(kind), **settings).reason is None
    assert checked(tmp_path, target, "tensors", source=packed("clean"), **settings).reason


def test_a_qlora_is_held_to_peft_on_the_widened_base(tmp_path, packed):
    tiny_adapter(packed("clean"), tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    settings = {"source": packed("nf4-double"), "adapter": tmp_path / "lora"}
    document = verified(tmp_path, "bf16", **settings)
    assert (document["status"], statuses(document)["widening"]) == ("passed", "passed")
    reference = check(document, "logits")["figures"]["reference"]
    assert reference == "transformers, given the tensors with PEFT"


def test_wrappers_in_the_names_of_a_model_and_its_adapter(tmp_path, packed):
    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace(".layers.0.", ".layers.0._fsdp_wrapped_module.")] = tensors.pop(
                name
            )

    tiny_adapter(packed("clean"), tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    edit_shard(tmp_path / "lora/adapter_model.safetensors", wrap)
    source = edited(packed("clean"), tmp_path / "source", wrap)
    document = verified(tmp_path, "model.pap", source=source, adapter=tmp_path / "lora")
    assert document["status"] == "passed", document["failure"]
