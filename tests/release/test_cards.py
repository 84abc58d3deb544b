"""What a folder says of its origin, and the licences that go with it."""

import json
import shutil
from dataclasses import replace

import pytest
from adapters import tiny_adapter
from huggingface_hub import ModelCard
from models import tiny_model
from support import settings_for

from weightmill import losses
from weightmill.errors import WeightmillError
from weightmill.formats.cards.folder import Runtime, with_card
from weightmill.formats.cards.licences import is_licence
from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.checkpoint import HubOrigin

RUNTIME = Runtime("MLX", "mlx", "They have 4 bits.", [["mlx_lm.chat", "--model", "."]])
CLIENT = "clients/bigbank-v3"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cards")
    tiny_adapter(tiny_model("llama", folder / "base"), folder / "lora")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "saved")


def files_of(folder, files=None, hub=None, **settings):
    sources = Sources(settings_for(folder, source=folder / "base", **settings))
    assert sources.source
    if hub:
        origin = HubOrigin(hub, "0" * 40)
        sources.opened["source"] = replace(sources.opened["source"], hub=origin, listing=())
    return with_card(sources, files or {}, RUNTIME, [])


def card_of(folder, **settings):
    return ModelCard(files_of(folder, **settings)["README.md"].decode())


def test_no_local_name_is_published(folder):
    for name in ("base", "lora"):
        matter = f"base_model: {CLIENT}\ntags: ['base_model:adapter:{CLIENT}']"
        (folder / name / "README.md").write_text(f"---\n{matter}\nlicense_link: /{CLIENT}\n---\n")
    config = {"_name_or_path": CLIENT, "text_config": {"_name_or_path": CLIENT, "width": 2}}
    configs = {
        "config.json": json.dumps(config).encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_file": f"/{CLIENT}/t.json"}).encode(),
        "generation_config.json": b'{"top_k":  2}',
    }
    files = files_of(folder, configs, adapter=folder / "lora")
    assert not any(b"bigbank" in content for content in files.values())
    assert json.loads(files["config.json"]) == {"text_config": {"width": 2}}
    assert files["generation_config.json"] == configs["generation_config.json"]


def test_a_base_on_the_hub_is_named_with_its_relation(folder):
    for relation, given in (("quantized", {}), ("finetune", {"adapter": folder / "lora"})):
        data = card_of(folder, hub="acme/Base", **given).data
        assert (data.base_model, data.get("base_model_relation")) == ("acme/Base", relation)


def test_the_licences_of_the_base_and_the_adapter_both_travel(folder):
    for name in ("LICENSE", "NOTICE.txt", "rules.md", "notes.txt"):
        (folder / "base" / name).write_text(f"base {name}")
    (folder / "base" / "README.md").write_text("---\nlicense: other\nlicense_link: rules.md\n---\n")
    (folder / "lora" / "LICENSE").write_text("tuned")
    (folder / "lora" / "NOTICE.txt").write_text("base NOTICE.txt")
    files = files_of(folder, adapter=folder / "lora")
    assert b"[LICENSE-base](./LICENSE-base)" in files.pop("README.md")
    assert files == {
        "LICENSE": b"tuned",
        "LICENSE-base": b"base LICENSE",
        "NOTICE.txt": b"base NOTICE.txt",
        "rules.md": b"base rules.md",
    }


def test_the_names_of_licence_files():
    names = "LICENSE Licence.md LICENSE-MODEL MODEL_LICENSE LICENSE-2.0 Notice COPYING USAGE_POLICY"
    others = "README.md license.py licenses.json terms.txt noticeable.txt license.safetensors"
    assert all(map(is_licence, [*names.split(), "Acme License Agreement.pdf", "USE_POLICY.md"]))
    assert not any(map(is_licence, others.split()))


def test_a_licence_with_a_comma_stays_one(folder):
    (folder / "base" / "README.md").write_bytes(b"---\nlicense: Acme Terms, v2\n---\ncaf\xe9")
    assert card_of(folder).data.license == "Acme Terms, v2"
    (folder / "base" / "README.md").write_text("\ufeff---\r\nlicense: [mit, gpl]\r\n---\r\n")
    assert card_of(folder).data.license == ["mit", "gpl"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("---\nlicense: mit\n---\n".encode("utf-16"), "not UTF-8"),
        (b"---\nlicense: caf\xe9\n---\n", "not UTF-8"),
        (b"---\nlicense: [mit\n---\n", "not a YAML mapping"),
        (b"---\na: " + b"[" * 999 + b"\n---\n", "not a YAML mapping"),
        (b"---\nlicense: mit\n", "no closing"),
        (b"---\nlicense: {a: b}\n---\n", "not a short text"),
    ],
)
def test_a_damaged_card_is_reported_and_the_publishers_is_refused(folder, capsys, content, message):
    (path := folder / "base" / "README.md").write_bytes(content)
    assert card_of(folder).data.license is None
    assert message in capsys.readouterr().err
    with pytest.raises(WeightmillError, match=message):
        files_of(folder, card=path)


def test_the_publishers_card_leads(folder):
    matter = "license: other\nlicense_name: acme\nlicense_link: https://acme.test\nlanguage: fr"
    (folder / "base" / "README.md").write_text(f"---\n{matter}\n---\n")
    matter = "license: mit\ntags: [mill]\nbase_model: acme/Tuned\ninference: false\nlanguage: no"
    (folder / "card.md").write_text(f"---\n{matter}\n---\n# Acme\n\nIt *grinds*.\n")
    card = card_of(folder, card=folder / "card.md")
    assert card.data.to_dict() == {
        "license": "mit",
        "language": ["no"],
        "base_model": "acme/Tuned",
        "base_model_relation": "quantized",
        "tags": ["mill", "mlx"],
        "library_name": "mlx",
        "pipeline_tag": "text-generation",
        "inference": False,
    }
    assert card.text.lstrip().startswith("# Acme\n\nIt *grinds*.\n")


def test_the_card_names_an_accepted_loss(folder):
    with losses.accepting(["routing", "pooling"]):
        losses.refuse("routing", "It routes otherwise.")
        text = card_of(folder).text
    assert "accept=routing" in text
    assert "accept=pooling" not in text
