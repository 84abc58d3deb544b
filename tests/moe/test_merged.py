import shutil

import fp8_models as fp8
import pytest
import torch
from fp8_models import files_of, load, read_json, signatures, write_json
from mock_hub import serving
from safetensors.torch import load_file, save_file
from support import build

from weightmill.errors import WeightmillError

MTP = "model.layers.3."
MTP_SHARD = "model-00005-of-00005.safetensors"
DESCRIPTION = "quant_model_description.json"
# The weights' stem, the description, and quantization_config.
KINDS = {
    "legacy": ("quant_model_weight_w8a8", "quant_model_description_w8a8.json", None),
    "ascendV1": ("quant_model_weight_w8a8", DESCRIPTION, None),
    "current": ("quant_model_weights", DESCRIPTION, None),
    "compressed": ("model", None, {"quant_method": "compressed-tensors", "ignore": ["lm_head"]}),
    "fp8": ("model", None, {"quant_method": "fp8"}),
}


@pytest.fixture
def source(tmp_path):
    return fp8.deepseek_checkpoint(tmp_path / "source")


@pytest.fixture
def quantized(tmp_path, source):
    return fp8.dropped_mtp(tmp_path / "quantized", source)


def under(prefix, tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_true_index(folder):
    (path,) = folder.glob("*.index.json")
    placed = {name: s.name for s in folder.glob("*.safetensors") for name in load_file(s)}
    size = sum(tensor.nbytes for tensor in load(folder).values())
    assert read_json(path) == {"metadata": {"total_size": size}, "weight_map": placed}
    return path.name


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_quantised_checkpoint(tmp_path, source, quantized, kind, shards):
    stem, description, scheme = KINDS[kind]
    held, config = load(quantized), read_json(quantized / "config.json")
    config |= {"quantization_config": scheme} if scheme else {}
    index = f"{stem}.safetensors.index.json"
    given = fp8.save(tmp_path / kind, held, config, shards=shards, stem=stem, index=index)
    if description:
        write_json(given / description, dict.fromkeys(held, "W8A8"))
    before = files_of(source), files_of(given)
    output = build(tmp_path / "1", "merged", source=source, quantized=given)

    added = under(MTP, fp8.widen_all(load(source)))
    assert signatures(load(output)) == signatures(held | added)
    assert assert_true_index(output) == index
    assert (files_of(source), files_of(given)) == before
    changed = {name for name, digest in files_of(output).items() if before[1].get(name) != digest}
    assert changed == {index, description or "config.json", "mtp-1.safetensors", "SHA256SUMS"}
    if description:
        kinds = dict.fromkeys(held, "W8A8") | dict.fromkeys(added, "FLOAT")
        assert read_json(output / description) == kinds
    else:
        key = "modules_to_not_convert" if kind == "fp8" else "ignore"
        listed = read_json(output / "config.json")["quantization_config"][key]
        assert listed == ["lm_head", *sorted(name.removesuffix(".weight") for name in added)]

    again = build(tmp_path / "2", "merged", source=source, quantized=output)
    assert files_of(again) == files_of(output)


@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        ("deepseek_v3", "model.layers.3."),
        ("glm4_moe", "model.layers.3."),
        ("qwen3_next", "mtp.layers.0."),
        ("glm4_moe", "model.mtp_layers.0."),  # MiMo's spelling
    ],
)
def test_detects_the_layers_of_each_family(tmp_path, family, prefix):
    from transformers import AutoModelForCausalLM

    model = fp8.transformers_moe(family, tmp_path / "saved")
    tensors = load(tmp_path / "saved")
    last = under("model.layers.2.", tensors)
    added = {name.replace("model.layers.2.", prefix): -tensor for name, tensor in last.items()}
    config = read_json(tmp_path / "saved/config.json")
    source = fp8.save(tmp_path / "source", tensors | added, config, shards=2)
    output = build(tmp_path, "merged", source=source, quantized=tmp_path / "saved")
    assert signatures(load_file(output / "mtp-1.safetensors")) == signatures(added)
    loaded = AutoModelForCausalLM.from_pretrained(output)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_shards_fit_after_widening_and_a_smaller_rebuild_leaves_none(tmp_path, source, quantized):
    output = build(
        tmp_path / "1", "merged", source=source, quantized=quantized, max_shard_size=74000
    )
    shards = sorted(output.glob("mtp-*"))
    assert {s.name for s in shards} == {f"mtp-{n + 1}.safetensors" for n in range(len(shards))}
    oversize = [list(load_file(shard)) for shard in shards if shard.stat().st_size > 74000]
    assert oversize == [[f"{MTP}eh_proj.weight"]]
    assert 5 < len(shards) < 12
    assert_true_index(output)

    remerged = build(tmp_path / "2", "merged", source=source, quantized=output)
    build(tmp_path / "1", "merged", source=source, quantized=quantized)
    assert [shard.name for shard in output.glob("mtp-*")] == ["mtp-1.safetensors"]
    assert files_of(remerged) == files_of(output)


def test_other_source_shards_may_be_absent(tmp_path, source, quantized):
    expected = files_of(build(tmp_path / "1", "merged", source=source, quantized=quantized))
    tensors = load(source)

    def shard_of(name):
        # One shard has the MTP scales and, without their own scales, the weights of layer 2.
        if name.startswith(MTP):
            return 1 if name.endswith("_scale_inv") else 2
        return int(name.startswith("model.layers.2.") and name.endswith(".weight"))

    config = read_json(source / "config.json")
    partial = fp8.save(tmp_path / "partial", tensors, config, shards=3, shard_of=shard_of)
    (partial / "model-00001-of-00003.safetensors").unlink()
    assert (
        files_of(build(tmp_path / "2", "merged", source=partial, quantized=quantized)) == expected
    )
    (partial / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(WeightmillError, match=r"model-00002-of-00003\.safetensors is missing"):
        build(tmp_path / "2", "merged", source=partial, quantized=quantized)


def test_only_the_mtp_shard_is_downloaded(tmp_path, source, quantized, monkeypatch):
    expected = files_of(build(tmp_path / "1", "merged", source=source, quantized=quantized))
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish("acme/source", source)
        hub.publish("acme/w8a8", quantized)
        output = build(tmp_path / "2", "merged", source="acme/source", quantized="acme/w8a8")
    assert files_of(output) == expected
    asked = {request.path.rpartition("/")[2] for request in hub.requests}
    assert {name for name in asked if name.startswith("model-")} == {MTP_SHARD}


def test_a_quantised_mtp_layer_is_replaced_with_its_scales(tmp_path, source, quantized):
    held = load(quantized)
    old = {f"{MTP}eh_proj.{part}": torch.ones(2, 2) for part in ("weight", "weight_offset")}
    given = fp8.save(tmp_path / "given", held | old, shards=2)
    write_json(given / DESCRIPTION, dict.fromkeys(held | old, "W8A8"))
    output = build(tmp_path, "merged", source=source, quantized=given)
    expected = held | under(MTP, fp8.widen_all(load(source)))
    assert signatures(load(output)) == signatures(expected)
    assert read_json(output / DESCRIPTION).keys() == expected.keys()
    assert_true_index(output)


def test_stale_shards_and_second_copies_go_and_other_files_stay(tmp_path, source, quantized, capfd):
    first, second = sorted(quantized.glob("*.safetensors"))
    expected = load(quantized) | under(MTP, fp8.widen_all(load(source)))
    name = next(iter(load_file(first)))
    save_file({**{n: expected[n] for n in load_file(second)}, name: torch.ones(1)}, second)
    shutil.copy(first, quantized / "old.safetensors")
    save_file({"x": torch.ones(1)}, quantized / "mtp-7.safetensors")
    save_file({"rotation": torch.ones(1)}, quantized / "rot.safetensors")
    for other in ("README.md", ".gitattributes", "SHA256SUMS"):
        (quantized / other).write_text("text")
    output = build(tmp_path, "merged", source=source, quantized=quantized)
    assert signatures(load(output)) == signatures(expected | {"rotation": torch.ones(1)})
    assert (output / "README.md").read_text() == "text" != (output / "SHA256SUMS").read_text()
    assert not (output / ".gitattributes").exists()
    assert "old.safetensors is left out" in capfd.readouterr().err


def test_a_second_prefix_keeps_the_first(tmp_path, source, quantized):
    first = build(tmp_path / "1", "merged", source=source, quantized=quantized)
    prefix = "model.layers.0.self_attn."
    output = build(tmp_path / "2", "merged", source=source, quantized=first, mtp_prefix=prefix)
    expected = load(first) | under(prefix, fp8.widen_all(load(source)))
    assert signatures(load(output)) == signatures(expected)
    assert_true_index(output)


def test_a_zeroed_layer_count_is_restored(tmp_path, source, quantized):
    config = read_json(quantized / "config.json")
    write_json(quantized / "config.json", config | {"num_nextn_predict_layers": 0})
    output = build(tmp_path, "merged", source=source, quantized=quantized)
    assert read_json(output / "config.json") == config


def test_refusals(tmp_path, source, quantized):
    def refused(message, **settings):
        with pytest.raises(WeightmillError, match=message):
            build(tmp_path, "merged", **{"source": source, "quantized": quantized, **settings})

    refused("quantized=", quantized=None)
    refused(r"mtp_prefix=mtp\. matches no tensor.*prefixes: model\.layers\.3\.", mtp_prefix="mtp.")
    refused(r"holds no MTP layers.*declares 1.*model\.layers\.2\.", source=quantized)
    refused("hidden_size is 64", source=fp8.deepseek_checkpoint(tmp_path / "other", hidden=64))
    (quantized / DESCRIPTION).unlink()
    refused("without its description")


def test_rotations_travel_with_a_folder_and_nothing_with_a_single_file(tmp_path, source, quantized):
    held, rotation = load(quantized), "optional/quarot.safetensors"
    given = fp8.save(tmp_path / "given", held, stem="quant_model_weights")
    optional = {"quarot": {"rotation_map": {"global_rotation": rotation}}}
    write_json(given / DESCRIPTION, dict.fromkeys(held, "W8A8") | {"optional": optional})
    (given / "optional").mkdir()
    save_file({"global_rotation": torch.eye(4)}, given / rotation)
    (given / "notes.md").write_text("text")
    output = build(tmp_path, "merged", source=source, quantized=given)
    assert files_of(output)[rotation] == files_of(given)[rotation]
    assert read_json(output / DESCRIPTION)["optional"] == optional

    single = given / "quant_model_weights.safetensors"
    with pytest.raises(WeightmillError, match="files in optional/"):
        build(tmp_path, "merged", source=source, quantized=single)
    write_json(given / DESCRIPTION, dict.fromkeys(held, "W8A8"))
    build(tmp_path, "merged", source=source, quantized=single)
    assert not {rotation, "notes.md"} & set(files_of(output))


def test_other_methods_are_told_of_the_added_layers_or_refused(tmp_path, source, quantized):
    def merged(**scheme):
        config = read_json(quantized / "config.json") | {"quantization_config": scheme}
        given = fp8.save(tmp_path / scheme["quant_method"], load(quantized), config)
        output = build(tmp_path, "merged", source=source, quantized=given)
        return read_json(output / "config.json")["quantization_config"]

    rules = merged(quant_method="gptq", dynamic={"+:.*": {"bits": 8}})["dynamic"]
    assert list(rules) == [r"-:model\.layers\.3\.", "+:.*"]
    with pytest.raises(WeightmillError, match=r"quant_method hqq.*accept=runtime_limits"):
        merged(quant_method="hqq")


@pytest.mark.parametrize("target", ["bf16", "merged", "experts"])
def test_licences_travel_and_local_names_do_not(tmp_path, source, quantized, target):
    for folder in (source, quantized):
        config = read_json(folder / "config.json") | {"_name_or_path": "clients/initech"}
        write_json(folder / "config.json", config)
        (folder / "USE_POLICY.md").write_text("Be good.")
    output = build(tmp_path, target, source=source, quantized=quantized)
    assert (output / "USE_POLICY.md").read_text() == "Be good."
    assert (output / "SHA256SUMS").read_text().count("USE_POLICY") == 1
    assert not any(b"initech" in path.read_bytes() for path in output.glob("*.json"))
