"""Folders that hold more than one model, or files of other libraries, and what is said of them."""

import json
import shutil

import pytest
import torch
import transformers
from adapters import tiny_adapter
from checkpoint_forms import edit_json, save_shards, weights_of, with_weights, without_weights
from input_forms import GGUF, PAP, digests
from mock_hub import serving
from safetensors.torch import load_file, save_file
from support import build, settings_for, snakemake

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.modules import modules_of


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def clean(mill):
    return mill.source("llama")


@pytest.fixture
def adapter(clean, tmp_path):
    tiny_adapter(clean, tmp_path / "adapter", target_modules=["q_proj"])
    return tmp_path / "adapter"


def negated(folder):
    return {name: -tensor for name, tensor in weights_of(folder).items()}


def assert_loads_as(output, source):
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (output, source)
    )
    ids = torch.arange(9)[None]
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=0.03, rtol=0)


def test_a_model_beside_an_adapter_is_its_base(clean, adapter, tmp_path, capsys):
    own = with_weights(clean, tmp_path / "own", negated(clean))
    both = shutil.copytree(adapter, shutil.copytree(own, tmp_path / "both"), dirs_exist_ok=True)
    output = build(tmp_path, "bf16", source=both)
    assert "holds a model and an adapter" in capsys.readouterr().err
    assert not list(output.glob("adapter*"))
    assert_loads_as(output, both)

    def built(**settings):
        return digests(build(tmp_path, PAP, **settings))

    assert (
        built(source=both) == built(source=own, adapter=adapter) == built(source=both, adapter=both)
    )
    assert built(source=clean, adapter=both) == built(source=adapter) != built(source=both)
    assert built(source=both / "model.safetensors") == built(source=own)


def test_a_trainers_leftovers_are_no_model(clean, adapter, tmp_path):
    expected = digests(build(tmp_path, PAP, source=adapter))
    shutil.copyfile(clean / "config.json", adapter / "config.json")
    for name in ("pytorch_model_fsdp.bin", "value_head.safetensors"):
        (adapter / name).write_text(name)
    assert digests(build(tmp_path, PAP, source=adapter)) == expected


def test_an_adapter_whose_weights_are_lacking_is_refused(mill, clean, adapter, tmp_path):
    (adapter / "adapter_model.safetensors").unlink()
    source = shutil.copytree(clean, adapter, dirs_exist_ok=True)
    with pytest.raises(WeightmillError, match=r"no adapter_model\.safetensors.*accept=adapter"):
        build(tmp_path, PAP, source=source)
    for settings in (
        {"source": source, "accept": "adapter"},
        {"source": source / "model.safetensors"},
    ):
        assert digests(build(tmp_path, PAP, **settings)) == digests(mill.clean(PAP))


def test_on_the_hub_the_named_base_counts_as_in_transformers(hub, clean, adapter, tmp_path, capsys):
    expected = digests(build(tmp_path, PAP, source=adapter))
    own = with_weights(clean, tmp_path / "own", negated(clean))
    edit_json(adapter / "adapter_config.json", lambda c: c.update(base_model_name_or_path="a/base"))
    hub.publish("a/base", clean)
    hub.publish("a/both", shutil.copytree(adapter, own, dirs_exist_ok=True))
    assert digests(build(tmp_path, PAP, source="a/both")) == expected
    assert "the model beside it is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["ema.safetensors", "sub/a.safetensors", "e.safetensors.index.json"]
)
def test_transformers_weights_picks_the_file(mill, hub, clean, tmp_path, name):
    source = with_weights(clean, tmp_path / "source", negated(clean))
    (source / "sub").mkdir()
    if name.endswith(".json"):
        save_shards(weights_of(clean), source, ["1.safetensors", "2.safetensors"], name)
    else:
        save_file(weights_of(clean), source / name)
    edit_json(source / "config.json", lambda config: config.update(transformers_weights=name))
    hub.publish("a/ema", source)
    for place in (source, "a/ema"):
        assert digests(build(tmp_path, PAP, source=place)) == digests(mill.clean(PAP))
    assert_loads_as(build(tmp_path, "bf16", source=source), source)


@pytest.mark.parametrize(
    ("name", "said"),
    [("../a.safetensors", "inside"), (7, "inside"), ("gone.safetensors", "is missing")],
)
def test_transformers_weights_never_falls_back(clean, tmp_path, name, said):
    source = shutil.copytree(clean, tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(transformers_weights=name))
    with pytest.raises(WeightmillError, match=said):
        build(tmp_path, "bf16", source=source)


MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_N": "Normalize"}
DENSE = {"linear.weight": torch.arange(128.0).reshape(2, 64)}


@pytest.fixture
def sentence(clean, tmp_path):
    folder = shutil.copytree(clean, tmp_path / "sentence")
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in MODULES.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    configs = ("1_Pooling/config", "2_Dense/config", "onnx/config")
    for name in (*configs, "sentence_bert_config", "config_sentence_transformers"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps({"file": name}))
    save_file(DENSE, folder / "2_Dense/model.safetensors")
    torch.save(DENSE, folder / "2_Dense/pytorch_model.bin")
    return folder


@pytest.mark.parametrize("on_hub", [False, True])
def test_sentence_transformers_files_are_copied(mill, hub, sentence, tmp_path, on_hub):
    hub.publish("a/sentence", sentence)
    source = "a/sentence" if on_hub else sentence
    output = build(tmp_path, "bf16", source=source)
    added = set(digests(output)) - set(digests(mill.clean("bf16")))
    assert added == {
        *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
        *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
    }
    assert all((output / name).read_bytes() == (sentence / name).read_bytes() for name in added)

    sources = Sources(settings_for(tmp_path, source=source))
    modules = modules_of(sources.source)
    assert {module.folder: module.kind for module in modules} == MODULES
    assert "README.md" not in sources.opened["source"].companions
    assert sources.file("README.md").read_text() == (sentence / "README.md").read_text()
    assert "README.md" in sources.opened["source"].companions
    assert sources.file("README.md", role="adapter") is sources.file("absent.md") is None


def test_an_edit_in_a_modules_folder_is_seen(sentence, tmp_path):
    snakemake(tmp_path, "output/bf16", source=sentence)
    (sentence / "1_Pooling/config.json").write_text("{}")
    snakemake(tmp_path, "output/bf16", source=sentence)
    assert (tmp_path / "output/bf16/1_Pooling/config.json").read_text() == "{}"


def test_a_module_cannot_lie_outside_the_checkpoint(sentence, tmp_path):
    (sentence / "modules.json").write_text('[{"type": "Dense", "path": "../secrets"}]')
    with pytest.raises(WeightmillError, match=r"modules\.json must list modules"):
        build(tmp_path, "bf16", source=sentence)


@pytest.mark.parametrize("shards", [1, 2])
def test_mistrals_files_go_with_its_own_weights(clean, tmp_path, shards):
    source = without_weights(clean, tmp_path / "source")
    state = {"output.weight": torch.ones(4, 2).to(torch.float8_e4m3fn)}
    state |= {"output.qscale_weight": torch.full((2, 2), 0.5), "norm.weight": torch.ones(2)}
    if shards == 1:
        save_file(state, source / "consolidated.safetensors")
    else:
        names = [f"consolidated-0000{n}-of-00002.safetensors" for n in (1, 2)]
        save_shards(state, source, names, "consolidated.safetensors.index.json")
    (source / "params.json").write_text(
        json.dumps({"dim": 2, "quantization_config": {"weight_block_size": [2, 1]}})
    )
    (source / "tokenizer.model.v3").write_bytes(b"pieces")
    output = build(tmp_path, "bf16", source=source)
    assert (weights_of(output)["output.weight"] == 0.5).all()
    assert json.loads((output / "params.json").read_text()) == {"dim": 2}
    assert (output / "tokenizer.model.v3").exists()

    shutil.copyfile(clean / "model.safetensors", source / "model.safetensors")
    output = build(tmp_path / "both", "bf16", source=source)
    assert weights_of(output).keys() == weights_of(clean).keys()
    assert not (output / "params.json").exists()


def test_mxfp4_stays_as_it_is_for_the_targets_that_know_it(clean, tmp_path):
    stem = "model.layers.0.mlp.experts.down_proj"
    state = {f"{stem}_blocks": torch.ones(2, 4, 1, 16), f"{stem}_scales": torch.ones(2, 4, 1)}
    source = with_weights(clean, tmp_path / "source", {n: t.byte() for n, t in state.items()})
    fields = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    edit_json(source / "config.json", lambda config: config.update(fields))
    sources = Sources(settings_for(tmp_path, source=source))
    assert sources.weights(sources.source) == sources.source.tensors
    with pytest.raises(WrongTarget, match="MXFP4, which output/experts cannot hold"):
        build(tmp_path, "experts", source=source)


def test_a_huge_config_is_refused_unread(clean, tmp_path):
    source = shutil.copytree(clean, tmp_path / "source")
    with open(source / "config.json", "r+b") as file:
        file.truncate(105_000_000)
    with pytest.raises(WeightmillError, match=r"config\.json has 105,000,000 bytes.*32 MiB"):
        build(tmp_path, PAP, source=source)


def test_merged_with_an_adapter_points_to_bf16(clean, adapter, tmp_path):
    for settings in ({"source": adapter}, {"source": clean, "adapter": adapter}):
        with pytest.raises(WeightmillError, match="LoRA merged in is output/bf16"):
            build(tmp_path, "merged", **settings)


def test_an_adapters_new_tokens_need_their_rows(clean, adapter, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(clean)
    rows = len(load_file(clean / "model.safetensors")["lm_head.weight"])
    tokenizer.add_tokens([f"<new{n}>" for n in range(rows - len(tokenizer) + 2)])
    tokenizer.save_pretrained(adapter)
    with pytest.raises(WeightmillError, match=r"save_embedding_layers=True.*accept=tokenization"):
        build(tmp_path, "bf16", source=adapter)
    with pytest.raises(WeightmillError, match="save_embedding_layers=True"):
        build(tmp_path, GGUF, source=adapter)
