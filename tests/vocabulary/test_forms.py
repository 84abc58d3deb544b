"""Each form of tokenizer gives the ids of its own library, and spelling changes nothing."""

import json
import random

import pytest
from models import END, QWEN_SPLIT
from sentencepiece import SentencePieceProcessor
from tokenizer_files import (
    CORPUS,
    SAMPLES,
    byte_bpe,
    checkpoint_in,
    edit_json,
    sentencepiece_model,
    splitting_on,
    vocabulary_in,
    write_json,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from weightmill.errors import WeightmillError
from weightmill.sources.tokenizers import merges
from weightmill.sources.tokenizers.byte_level import ALPHABET, from_bytes, to_bytes
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.load import read_sentencepiece
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType


def saved(folder, tokenizer, rows=320):
    tokenizer.save(str(folder / "tokenizer.json"))
    return vocabulary_in(folder, rows)


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def test_the_byte_alphabet_is_that_of_tokenizers():
    assert sorted(ALPHABET) == sorted(pre_tokenizers.ByteLevel.alphabet())
    for text in SAMPLES:
        [(spelled, _)] = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
        assert from_bytes(text.encode()) == spelled
        assert to_bytes(spelled) == text.encode()


def test_a_byte_level_tokenizer_json(tmp_path):
    tokenizer = byte_bpe(splitting_on(QWEN_SPLIT))
    tokenizer.add_tokens(["größer"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(f"{END} $A", None, [(END, 0)])]
    )
    vocabulary = saved(tmp_path, tokenizer, 321)
    codec, spelled = Codec(vocabulary), token_bytes(vocabulary)
    assert (vocabulary.kind, vocabulary.add_bos, vocabulary.add_eos) == ("byte_bpe", True, False)
    assert vocabulary.types[::320] == (TokenType.CONTROL, TokenType.USER_DEFINED)
    for text in (*SAMPLES, f"a{END}b"):
        assert codec.encode(text) == tokenizer.encode(text).ids
        ids = codec.encode(text, special=False)
        assert ids == tokenizer.encode(text, add_special_tokens=False).ids
        assert b"".join(spelled[number] for number in ids) == text.encode()
        assert codec.decode(ids) == text


def test_scores_fall_with_merge_rank(tmp_path):
    vocabulary = saved(tmp_path, byte_bpe())
    made = [vocabulary.tokens.index(first + second) for first, second in vocabulary.merges]
    assert [vocabulary.scores[number] for number in made] == [-1 - r for r in range(len(made))]
    assert vocabulary.scores[0] < vocabulary.scores[made[-1]]


def test_a_unigram_tokenizer_json(tmp_path):
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=250, special_tokens=["<unk>"], unk_token="<unk>", show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    vocabulary = saved(tmp_path, tokenizer)
    assert (vocabulary.kind, vocabulary.types[0]) == ("unigram", TokenType.UNKNOWN)
    for text in (*SAMPLES, "ᚠᚢᚦ"):
        assert Codec(vocabulary).encode(text) == tokenizer.encode(text).ids


def _merges_as_text(document):
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]


def _shuffled(document):
    entries = list(document["model"]["vocab"].items())
    random.Random(0).shuffle(entries)
    document["model"]["vocab"] = dict(entries)


def _as_in_2020(document):
    for key in ("type", "byte_fallback", "ignore_merges"):
        del document["model"][key]
    document["model"].update(continuing_subword_prefix="", end_of_word_suffix="")
    del document["pre_tokenizer"]["use_regex"]
    document["post_processor"] = {**document["pre_tokenizer"], "trim_offsets": False}


def _wrapped(document):
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [document["pre_tokenizer"]]}
    document["normalizer"] = {"type": "Sequence", "normalizers": []}


def _left_from_training(document):
    document["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    document["model"]["dropout"] = 0.5


@pytest.mark.parametrize(
    "respell", [_merges_as_text, _shuffled, _as_in_2020, _wrapped, _left_from_training]
)
def test_spelling_changes_nothing(tmp_path, respell):
    clean = saved(tmp_path, byte_bpe())
    edit_json(tmp_path / "tokenizer.json", respell)
    # Unlike equality, the text also shows the order of keys.
    assert repr(vocabulary_in(tmp_path)) == repr(clean)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("style", [{"indent": 2, "ensure_ascii": False}, {"separators": ",:"}])
def test_merges_read_in_runs_are_those_of_the_json(tmp_path, style, as_text):
    signs = [*'"\\[],:/Ġé', *"abcdefghijklmnopqrstuvwxyz0123456789"]
    pairs = [(a, b) for a in signs for b in signs]
    pairs += [(a + b, c) for a, b in pairs for c in signs[:5]]
    tokens = [*signs, *map("".join, pairs), "merges", '"merges":[']
    document = json.loads(byte_bpe().to_str()) | {"added_tokens": []}
    document["model"]["vocab"] = {token: number for number, token in enumerate(tokens)}
    document["model"]["merges"] = list(map(" ".join, pairs)) if as_text else pairs
    text = json.dumps(document, **style)
    (tmp_path / "tokenizer.json").write_text(text, "utf-8")
    assert len(pairs) > 2 * merges.AT_ONCE
    assert vocabulary_in(tmp_path, len(tokens)).merges == tuple(pairs)

    (tmp_path / "tokenizer.json").write_text(text[:-5000], "utf-8")
    with pytest.raises(WeightmillError, match=r"tokenizer\.json is not valid JSON"):
        vocabulary_in(tmp_path, len(tokens))


@pytest.mark.parametrize("depth", [200, 900, 5000])
@pytest.mark.parametrize("key", ["normalizer", "unk_token", "merges"])
def test_deep_nesting_is_refused(tmp_path, key, depth):
    document = json.loads(byte_bpe().to_str())
    (document if key in document else document["model"])[key] = "DEEP"
    text = json.dumps(document).replace('"DEEP"', "[" * depth + "]" * depth)
    (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(WeightmillError, match=r"tokenizer\.json"):
        vocabulary_in(tmp_path)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2TokenizerFast"])
def test_vocab_and_merges_take_the_default_of_their_class(tmp_path, capsys, name):
    byte_bpe(whole_text=True).model.save(str(tmp_path))
    write_json(tmp_path / "added_tokens.json", {"<tool>": 320})
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": name})
    vocabulary = vocabulary_in(tmp_path, 321)
    assert f"the default of {name.removesuffix('Fast')}" in capsys.readouterr().err
    reference = auto_tokenizer(tmp_path)
    for text in (*SAMPLES, f"cafe\u0301{END} <tool>"):
        assert Codec(vocabulary).encode(text) == reference.encode(text)
    reference.save_pretrained(tmp_path / "again")
    assert repr(vocabulary_in(tmp_path / "again", 321)) == repr(vocabulary)


def test_byte_order_marks_and_crlf_change_nothing(tmp_path):
    byte_bpe().model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}, indent=1))
    (tmp_path / "chat_template.jinja").write_text("one\ntwo")
    clean = vocabulary_in(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert vocabulary_in(tmp_path) == clean


def test_more_rows_than_tokens_are_padded_and_no_id_moves(tmp_path):
    tokenizer = byte_bpe()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    late = {"325": {"content": "<late>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": late})
    vocabulary = vocabulary_in(tmp_path, 330)
    assert vocabulary.tokens[:320] == tuple(map(tokenizer.id_to_token, range(320)))
    unused = [number for number, kind in enumerate(vocabulary.types) if kind == TokenType.UNUSED]
    assert unused == [320, 321, 322, 323, 324, 326, 327, 328, 329]
    assert len(set(vocabulary.tokens)) == len(vocabulary.scores) == 330
    assert Codec(vocabulary).encode("<late>") == [325]
    assert Codec(vocabulary).decode([321, 325, 329]) == "<late>"


@pytest.mark.parametrize("file", ["tokenizer.model", "spiece.model"])
@pytest.mark.parametrize(("model_type", "kind"), [("bpe", "piece_bpe"), ("unigram", "unigram")])
def test_sentencepiece(tmp_path, file, model_type, kind):
    model = sentencepiece_model(model_type=model_type, user_defined_symbols=["mills"])
    (tmp_path / file).write_bytes(model)
    vocabulary, reference = vocabulary_in(tmp_path, 512), SentencePieceProcessor(model_proto=model)
    pieces = range(reference.vocab_size())
    assert vocabulary.kind == kind
    assert vocabulary.tokens[: len(pieces)] == tuple(map(reference.id_to_piece, pieces))
    assert vocabulary.scores[: len(pieces)] == tuple(map(reference.get_score, pieces))
    assert vocabulary.types.count(TokenType.BYTE) == 256
    assert vocabulary.special == {"bos": 1, "eos": 2, "unk": 0}
    codec = Codec(vocabulary)
    for text in (*SAMPLES, " a space first", ""):
        assert codec.encode(text) == reference.encode(text, add_bos=True)
        assert codec.decode(codec.encode(text, special=False)) == text


@pytest.mark.parametrize(
    "options",
    [
        {"add_bos_token": False},
        {"add_bos_token": True, "legacy": True},
        {"add_bos_token": True, "add_eos_token": True, "legacy": False},
        {"add_bos_token": False, "add_prefix_space": False},
    ],
)
def test_sentencepiece_with_its_settings_agrees_with_transformers(tmp_path, options):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    write_json(tmp_path / "added_tokens.json", {"<|user|>": 480})
    names = {"tokenizer_class": "LlamaTokenizer", "additional_special_tokens": ["<|user|>"]}
    write_json(tmp_path / "tokenizer_config.json", names | options)
    codec = Codec(vocabulary_in(tmp_path, 512, model_type="llama"))
    reference = auto_tokenizer(tmp_path)
    for text in (*SAMPLES, "the</s>river", "<|user|>the mill"):
        assert codec.encode(text) == reference.encode(text)


def test_both_forms_give_the_ids_of_the_json_and_the_scores_of_the_model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    alone, reference = vocabulary_in(tmp_path, 512), auto_tokenizer(tmp_path)
    reference.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    both = vocabulary_in(tmp_path, 512)
    assert both.definition is not None
    assert (both.tokens, both.types, both.scores) == (alone.tokens, alone.types, alone.scores)
    assert Codec(both).encode(" a space first") == reference.encode(" a space first")
    assert read_sentencepiece(checkpoint_in(tmp_path), 512) == alone


def test_the_trainers_paths_are_not_kept(tmp_path):
    import sentencepiece

    (tmp_path / "corpus.txt").write_text("\n".join(CORPUS))
    sentencepiece.SentencePieceTrainer.train(
        input=tmp_path / "corpus.txt",
        model_prefix=tmp_path / "tokenizer",
        vocab_size=200,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    assert tmp_path.name.encode() in (tmp_path / "tokenizer.model").read_bytes()
    assert tmp_path.name.encode() not in vocabulary_in(tmp_path).sentencepiece
