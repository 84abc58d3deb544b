"""Whatever shapes an output is in its provenance, also where it is no tensor and no config."""

import json

import huggingface_hub
import pytest
from gguf_files import fields_of, write_gguf
from gguf_sources import dense, entries_for, low, shapes_of, write_matrix, write_model
from mock_hub import serving
from models import tiny_model
from support import build, settings_for

from weightmill.formats.inputs import Sources
from weightmill.sources.hub.cache import hub_cache

SHAPES, RERANKER, POOLING = low(shapes_of([dense()])), "# Qwen3-Reranker\n", "qwen3.pooling_type"


def recorded(output, role="source"):
    return json.loads(output.with_name(f"{output.name}.provenance.json").read_bytes())["inputs"][
        role
    ]


def assert_only_the_header_differs(first, second):
    assert first["tensors"] == second["tensors"]
    assert first["files"]["header"] != second["files"]["header"]
    assert first["digest"] != second["digest"]


@pytest.fixture
def qwen3(tmp_path):
    source = tiny_model("qwen3", tmp_path / "source", vocab_size=322)
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] |= {"yes": 321, "no": 320}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    return source


def test_the_header_of_a_gguf_source(tmp_path):
    def origin(name):
        source = write_model(tmp_path / f"{name}.gguf", SHAPES, extra=lambda w: w.add_name(name))
        return recorded(build(tmp_path, "model.gguf", source=source))

    assert_only_the_header_differs(origin("one"), origin("two"))


def test_the_header_of_a_matrix(tmp_path):
    source, entries = write_model(tmp_path / "source.gguf", SHAPES), entries_for(SHAPES)

    def origin(text):
        settings = {"dtype": "q4_k_m", "imatrix": write_matrix(tmp_path / text, entries, text)}
        return recorded(build(tmp_path, "model.gguf", source=source, **settings), "imatrix")

    assert_only_the_header_differs(origin("one"), origin("two"))


def test_the_header_of_a_pap_source(tmp_path, qwen3):
    def origin(context):
        pap = build(tmp_path / str(context), "model.pap", source=qwen3, context_length=context)
        return recorded(build(tmp_path, "model.gguf", source=pap))

    assert_only_the_header_differs(origin(64), origin(32))


def test_a_card_counts_only_if_it_makes_a_reranker(tmp_path, qwen3):
    (qwen3 / "README.md").write_text("# Qwen3\n")
    assert "README.md" not in recorded(build(tmp_path, "model.gguf", source=qwen3))["files"]
    assert qwen3 / "README.md" in Sources(settings_for(tmp_path, source=qwen3)).source.watched
    assert not (build(tmp_path, "bf16", source=qwen3) / "README.md").exists()
    (qwen3 / "README.md").write_text(RERANKER)
    assert "README.md" in recorded(build(tmp_path, "model.gguf", source=qwen3))["files"]
    assert POOLING in fields_of(write_gguf(build(tmp_path, "bf16", source=qwen3)))


def test_a_card_that_is_out_of_reach_is_asked_for_again(tmp_path, qwen3, monkeypatch, capsys):
    (qwen3 / "README.md").write_text(RERANKER)
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish("acme/tiny", qwen3)
        assert POOLING in fields_of(build(tmp_path, "model.gguf", source="acme/tiny"))
        (card,) = hub_cache().glob("*/snapshots/*/README.md")
        card.resolve().unlink()
        card.unlink(missing_ok=True)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        sources = Sources(settings_for(tmp_path, source="acme/tiny"))
        assert sources.source.provisional and sources.opened["source"].provisional
        assert "README.md of acme/tiny is left out" in capsys.readouterr().err
