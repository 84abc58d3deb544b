"""Special tokens and chat templates from the files beside a tokenizer, and what is refused."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import END
from tokenizer_files import byte_bpe, edit_json, sentencepiece_model, vocabulary_in, write_json
from tokenizers import Tokenizer, models

from weightmill.errors import WeightmillError
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.vocabulary import TokenType


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_bpe(size=300)
    tokenizer.add_special_tokens(["<a>", "<b>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("eos", ["<b>", {"__type": "AddedToken", "content": "<b>"}])
def test_roles_by_name_win_over_ids_in_the_config(folder, file, eos):
    write_json(folder / file, {"eos_token": eos, "unk_token": None})
    write_json(folder / "generation_config.json", {"eos_token_id": [300, 9999]})
    vocabulary = vocabulary_in(folder, bos_token_id=0, eos_token_id=0, pad_token_id=-1)
    assert vocabulary.special == {"bos": 0, "eos": 301}
    assert vocabulary.stop_ids == (0, 300, 301)


def test_declared_tokens_get_the_ids_that_transformers_gives(folder):
    from transformers import AutoTokenizer

    names = {"pad_token": "[PAD]", "additional_special_tokens": ["<new>"]}
    names |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END}
    write_json(folder / "tokenizer_config.json", names)
    vocabulary, reference = vocabulary_in(folder), AutoTokenizer.from_pretrained(folder)
    assert vocabulary.special["pad"] == reference.pad_token_id == 302
    assert vocabulary.types[303] == TokenType.CONTROL
    assert Codec(vocabulary).encode("a<new>[PAD]") == reference.encode("a<new>[PAD]")


def test_chat_templates_in_every_spelling(folder):
    config, both = folder / "tokenizer_config.json", {"default": "plain", "tools": "with tools"}
    write_json(folder / "chat_template.json", {"chat_template": "a processor's"})
    assert vocabulary_in(folder).chat_templates == {"default": "a processor's"}
    write_json(config, {"chat_template": "inline"})
    assert vocabulary_in(folder).chat_templates == {"default": "inline"}
    write_json(config, {"chat_template": [{"name": n, "template": t} for n, t in both.items()]})
    assert vocabulary_in(folder).chat_templates == both
    write_json(config, {"chat_template": "stale"})
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tools.jinja").write_text("with tools")
    assert vocabulary_in(folder).chat_templates == both


def test_a_fine_tune_may_rename_a_reserved_piece(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(control_symbols=["[control_3]"]))
    renamed = {"3": {"content": "<|im_start|>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": renamed})
    assert Codec(vocabulary_in(tmp_path, 512)).encode("<|im_start|>", False) == [3]


def test_a_token_beyond_the_embedding_is_named(folder):
    with pytest.raises(WeightmillError, match=r"'<b>'.* id 301.* 301 rows"):
        vocabulary_in(folder, 301)
    write_json(folder / "tokenizer_config.json", {"pad_token": "[PAD]", "eos_token": "[PAD]"})
    with pytest.raises(WeightmillError, match=r"'\[PAD\]'.* id 302"):
        vocabulary_in(folder, 302)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.pop("model"), "lacks 'model'"),
        (lambda d: d["model"]["merges"].append("a b c"), "not a pair"),
        (lambda d: d["model"]["merges"].append("~ ~"), "makes a token"),
        (lambda d: d["model"]["vocab"].update(twin=5), "both have id 5"),
        (lambda d: d["model"]["vocab"].update(low=-1), "whole numbers"),
        (lambda d: d["model"]["vocab"].update(far=10**15), "'far'"),
        (lambda d: d["model"]["vocab"].update({"\ud800": 310}), "surrogates"),
        (lambda d: d["added_tokens"][1].update(id=7), "'<a>' has id 7"),
        (lambda d: d["pre_tokenizer"].update(type="Novel"), "library refuses"),
        (lambda d: d["model"].update(end_of_word_suffix="</w>"), "word markers"),
    ],
)
def test_a_damaged_tokenizer_json_is_refused(folder, damage, message):
    edit_json(folder / "tokenizer.json", damage)
    with pytest.raises(WeightmillError, match=message) as refusal:
        vocabulary_in(folder)
    assert "tokenizer.json" in str(refusal.value)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("notes.txt", b"", "has no tokenizer"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.model", b"", "not a SentencePiece model"),
        ("tokenizer.json", b"{", "not valid JSON"),
        ("tokenizer.json", Tokenizer(models.WordLevel()).to_str().encode(), "WordLevel"),
    ],
)
def test_a_missing_or_foreign_tokenizer_is_refused(tmp_path, file, content, message):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(WeightmillError, match=message):
        vocabulary_in(tmp_path)


def _places(value, path=()):
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value)))[:12]:
            yield (*path, key)
            yield from _places(value[key], (*path, key))


def test_any_wrong_value_is_refused_or_gives_a_working_codec(folder):
    documents = {
        "tokenizer.json": json.loads((folder / "tokenizer.json").read_bytes()),
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "eos_token": {"content": END},
            "additional_special_tokens": ["<a>"],
            "added_tokens_decoder": {"302": {"content": "<c>"}},
            "chat_template": [{"name": "default", "template": "text"}],
        },
    }
    wrong = [None, True, -1, 1.5, 2**70, float("nan"), "", "x", "\ud800", [], [[]], {}, {"a": 1}]

    @settings(max_examples=600, derandomize=True, database=None, deadline=None)
    @given(st.sampled_from([p for p in _places(documents) if p[1:]]), st.sampled_from(wrong))
    def check(place, value):
        holder = damaged = copy.deepcopy(documents)
        for key in place[:-1]:
            holder = holder[key]
        holder[place[-1]] = value
        for name, document in damaged.items():
            write_json(folder / name, document)
        try:
            vocabulary = vocabulary_in(folder)
        except WeightmillError:
            return
        json.dumps(vocabulary.definition, allow_nan=False, ensure_ascii=False).encode()
        assert max(Codec(vocabulary).encode("the <a>")) < 320

    check()
