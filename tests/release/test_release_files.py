"""A release's GGUF files: their names, what they say of the model, and their pieces."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from adapters import tiny_adapter
from gguf_files import fields_of, pieces_of, recipes_of, tensors_of, write_pieces
from models import TEXT, tiny_model
from packed_models import gptq, repacked
from support import require, settings_for
from vision_models import seeing_model

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.naming import model_name
from weightmill.formats.inputs import Sources
from weightmill.release.write import describe
from weightmill.runtime import llama_cpp

CARD = """---
license: other
license_name: acme-1.0
base_model:
- acme/Base-1B
- /home/someone/models/base
language: [en, no]
---
# A model
---
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "source"
    return tiny_model("llama", folder, hidden_size=256, intermediate_size=256)


@pytest.fixture
def source(plain, tmp_path):
    copy = shutil.copytree(plain, tmp_path / "source")
    (copy / "README.md").write_text(CARD)
    return copy


def layouts(source, name="Acme-1B", dtype="q4_k_m", **settings):
    resolved = settings_for(
        source.parent, source=source, quants=dtype, evaluation="none", **settings
    )
    resolved = replace(resolved, model_name=name)
    return describe(Sources(resolved), resolved).batches[0].files


def release(source, *arguments, **settings):
    files = layouts(source, *arguments, **settings)
    return [write_pieces(source.parent / name, pieces) for name, pieces in files.items()]


def general(path):
    return {k[8:]: value for k, value in fields_of(path).items() if k.startswith("general.")}


@pytest.mark.parametrize("card", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")])
def test_the_file_says_what_the_card_does(source, card):
    (source / "README.md").write_bytes(card.encode())
    [path] = release(source, "Acme 1B")
    assert path.name == "Acme-1B-Q4_K_M.gguf"
    assert general(path) == {
        **{"architecture": "llama", "type": "model", "name": "Acme 1B"},
        **{"license": "other", "license.name": "acme-1.0", "languages": ["en", "no"]},
        "size_label": "952K",
        **{"quantization_version": 2, "file_type": 15},
    }


def test_an_adapters_card_comes_before_that_of_its_base(source, tmp_path):
    tiny_adapter(source, adapter := tmp_path / "adapter")
    (adapter / "README.md").write_text(f"---\nbase_model: {source}\nlanguage: fr\n---\n")
    [path] = release(adapter)
    assert general(path).items() >= {"license": "other", "languages": ["fr"]}.items()
    assert tmp_path.name.encode() not in path.read_bytes()


def test_a_local_cards_base_is_in_the_card_once_it_is_known_on_the_hub(source, monkeypatch):
    def opening():
        resolved = settings_for(source.parent, source=source, evaluation="none")
        return describe(Sources(resolved), resolved).documents.facts.opening

    cache = source.parent / "hub"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    assert "acme/Base-1B" not in opening()
    (snapshot := cache / "models--acme--Base-1B" / "snapshots" / "0").mkdir(parents=True)
    (snapshot / "config.json").touch()
    assert "base_model: acme/Base-1B\nbase_model_relation: finetune" in opening()


def test_the_publishers_base_is_in_the_file(source):
    (card := source.parent / "card.md").write_text("---\nbase_model: acme/Tuned\n---\n")
    fields = general(release(source, card=card)[0])
    assert fields["base_model.0.repo_url"] == "https://huggingface.co/acme/Tuned"


def test_the_card_says_which_files_were_rounded_twice(plain, tmp_path):
    repacked(plain, tmp_path / "packed", *gptq(4))
    resolved = settings_for(tmp_path, source="packed", quants="f16,q2_k", evaluation="none")
    [note] = describe(Sources(resolved), resolved).documents.facts.limits
    assert "rounded twice" in note
    assert note.endswith("This holds for Q2_K.")


def test_a_vision_model_has_its_projector_and_no_warning(tmp_path, capsys):
    source = seeing_model("smolvlm", tmp_path / "source")
    resolved = settings_for(tmp_path, source=source, quants="q8", evaluation="none")
    assert (
        describe(Sources(resolved), resolved).documents.facts.projector == "mmproj-model-F16.gguf"
    )
    assert "warning" not in capsys.readouterr().err


def test_names(source):
    assert list(layouts(source, "../a/b: c", dtype="q8")) == ["a-b-c-Q8_0.gguf"]
    assert list(layouts(source, tensor_types="attn_v=q8_0")) == ["Acme-1B-CUSTOM-Q4_K_M.gguf"]
    [path] = release(source, None, dtype="bf16")
    assert path.name == "model-BF16.gguf"
    assert "name" not in general(path)
    with pytest.raises(WeightmillError, match="cannot name a file"):
        layouts(source, "x" * 300)
    local = settings_for(source.parent, source=source)
    assert model_name(local) is None
    assert model_name(replace(local, source="acme/Base-1B")) == "Base-1B"
    assert model_name(replace(local, source="acme/Base-1B", model_name="none")) is None


def test_the_recipes_are_those_of_model_gguf_whole_or_split(source):
    expected = recipes_of(pieces_of(source, dtype="q4_k_m"))
    for settings in ({}, {"max_file_size": 200_000}):
        files = layouts(source, **settings).values()
        assert recipes_of(piece for pieces in files for piece in pieces) == expected


def test_the_pieces_are_those_of_llama_gguf_split_and_load(source):
    [whole] = release(source, dtype="f32")
    line = [require("llama-gguf-split"), "--split-max-size", "1M", whole, source.parent / "theirs"]
    subprocess.run(line, check=True, capture_output=True)
    theirs = sorted(source.parent.glob("theirs-*"))
    # That program's limit leaves out the header.
    limit = 1_000_000 + min(tensor.data_offset for tensor in tensors_of(whole).values()) + 96
    ours = release(source, dtype="f32", max_file_size=limit)
    assert len(ours) > 2
    assert [p.name for p in ours] == [p.name.replace("theirs", "Acme-1B-F32") for p in theirs]
    assert [path.read_bytes() for path in ours] == [path.read_bytes() for path in theirs]
    logits = [llama_cpp.evaluate(path, TEXT[:180] + "\\n\n")[1] for path in (whole, ours[0])]
    assert np.array_equal(*logits)


def test_no_piece_is_over_the_limit_unless_a_tensor_is(source, capsys):
    size = release(source)[0].stat().st_size
    assert len(release(source, max_file_size=size)) == 1
    for limit in (size - 1, size // 3):
        sizes = [path.stat().st_size for path in release(source, max_file_size=limit)]
        assert len(sizes) > 1
        assert max(sizes) <= limit
    assert "max_file_size" not in capsys.readouterr().err
    layouts(source, max_file_size=50_000)
    assert "because output.weight cannot be split" in capsys.readouterr().err
    with pytest.raises(WeightmillError, match=r"the header of Acme-1B-Q4_K_M\.gguf alone"):
        layouts(source, max_file_size=1000)
