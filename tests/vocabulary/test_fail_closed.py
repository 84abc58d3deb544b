"""What the files beside a tokenizer say is carried or refused."""

import itertools

import pytest
from support import VECTORS
from tokenizer_files import (
    byte_bpe,
    edit_json,
    sentencepiece_model,
    splitting_on,
    vocabulary_in,
    write_json,
)
from tokenizers import processors
from vocabulary_files import llama_ids, vocabulary_gguf

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.merges import as_pairs
from weightmill.sources.tokenizers.pieces import parse_model, processor

LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


@pytest.fixture
def pieces(tmp_path):
    """A folder with a SentencePiece model of 352 pieces."""
    model = (VECTORS / "llama-gqa/source/tokenizer.model").read_bytes()
    (tmp_path / "tokenizer.model").write_bytes(model)
    write_json(tmp_path / "tokenizer_config.json", LLAMA)
    return tmp_path


def fields_in(folder, rows=512, **config):
    return vocabulary_gguf(folder / "vocabulary.gguf", vocabulary_in(folder, rows, **config))


def test_a_model_whose_scores_would_merge_otherwise_than_the_json_beside_it(tmp_path):
    from transformers import AutoTokenizer

    model = parse_model(sentencepiece_model(allow_whitespace_only_pieces=True))
    runs = [piece for piece in model.pieces if set(piece.piece) == {"▁"} and piece.piece[1:]]
    for piece in runs:
        piece.score = -1e9  # As in Llama's model.
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    write_json(tmp_path / "tokenizer_config.json", LLAMA)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    reference.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    fields_in(tmp_path)
    text = "".join(f"the{' ' * n}{letter}" for n in range(1, 7) for letter in "abcdefghilmnoprstw")
    assert runs
    assert llama_ids(tmp_path / "vocabulary.gguf", text) == reference.encode(text, None, False)


@pytest.mark.parametrize("stated", [None, False, True])
def test_a_sentencepiece_model_alone_starts_with_bos_unless_told_not_to(pieces, capsys, stated):
    write_json(pieces / "tokenizer_config.json", LLAMA | {"add_bos_token": stated})
    fields_in(pieces)
    reference = processor((pieces / "tokenizer.model").read_bytes())
    expected = reference.encode("the mill", add_bos=stated is not False)
    assert llama_ids(pieces / "vocabulary.gguf", "the mill", framed=True) == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("flag", "text"), [("lstrip", " <end>"), ("single_word", "<end>a")])
def test_stripping_that_a_sentencepiece_model_cannot_keep_is_refused(pieces, flag, text):
    added = {"added_tokens_decoder": {"352": {"content": "<end>", flag: True}}}
    write_json(pieces / "tokenizer_config.json", LLAMA | added)
    vocabulary_in(pieces, 512)
    (pieces / "chat_template.jinja").write_text("{{ messages[1].content }}" + text)
    with pytest.raises(WeightmillError, match=r"'<end>'.*accept=tokenization"):
        vocabulary_in(pieces, 512)


@pytest.mark.parametrize("framed", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_bos_comes_once_if_either_file_asks_for_it(tmp_path, capsys, framed, wanted):
    tokenizer = byte_bpe(size=260)
    end = tokenizer.id_to_token(0)
    bare = tokenizer.encode("a mill").ids
    if framed:
        tokenizer.post_processor = processors.TemplateProcessing(f"{end} $A", None, [(end, 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = {"bos_token": end, "eos_token": end, "add_bos_token": wanted, "add_eos_token": wanted}
    write_json(tmp_path / "tokenizer_config.json", options)
    fields_in(tmp_path)
    expected = [0] * (framed or wanted) + bare
    assert llama_ids(tmp_path / "vocabulary.gguf", "a mill", framed=True) == expected
    assert Codec(vocabulary_in(tmp_path)).encode("a mill") == expected
    assert not capsys.readouterr().err


def test_bytes_that_transformers_saved_again_as_pieces_are_refused(tmp_path):
    from transformers import LlamaTokenizer

    byte_bpe().save(str(tmp_path / "tokenizer.json"))
    LlamaTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(WeightmillError, match=r"loses every space.*from the base model"):
        vocabulary_in(tmp_path, 512)


def test_a_source_that_never_stops_gets_no_word_as_its_eos(tmp_path):
    byte_bpe(size=260).save(str(tmp_path / "tokenizer.json"))
    assert [fields_in(tmp_path, rows)["eos_token_id"] for rows in (260, 261)] == [0, 260]


def test_more_merges_than_the_limit_are_refused():
    with pytest.raises(WeightmillError, match="over 700,000 merges"):
        as_pairs(itertools.repeat(["a", "a"]), {"a": 0})


def test_a_vocabulary_over_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(WeightmillError, match=r"1,280,000 rows.* 524,288"):
        vocabulary_in(tmp_path, 1_280_000)


@pytest.mark.parametrize(
    ("name", "options"),
    [("<pad>", {}), ("<fill>", {"pad_token": "<fill>"}), ("<image_soft_token>", {})],
)
def test_padding_beyond_the_rows_is_left_out(pieces, capsys, name, options):
    clean = fields_in(pieces, 352)
    write_json(pieces / "added_tokens.json", {name: 352})
    write_json(pieces / "tokenizer_config.json", LLAMA | options)
    assert fields_in(pieces, 352, pad_token_id=352) == clean
    assert (f"{name!r} has id 352" in capsys.readouterr().err) == ("soft" not in name)


def test_any_other_token_beyond_the_rows_is_refused_as_an_added_one(pieces):
    write_json(pieces / "added_tokens.json", {"<pad>": 352, "<|user|>": 353})
    with pytest.raises(WeightmillError, match=r"'<\|user\|>' that is added to tokenizer\.model"):
        vocabulary_in(pieces, 352)


def test_sampling_defaults_are_carried(pieces, capsys):
    given = {"temperature": 1, "top_k": 20.0, "top_p": 0.8, "min_p": 0, "repetition_penalty": 1.1}
    write_json(pieces / "generation_config.json", given)
    found = {key: value for key, value in fields_in(pieces).items() if "sampling" in key}
    expected = {"temp": 1.0, "top_k": 20, "top_p": 0.8, "min_p": 0.0, "penalty_repeat": 1.1}
    assert found == {f"general.sampling.{key}": value for key, value in expected.items()}
    write_json(pieces / "generation_config.json", {"top_k": None, "top_p": 7, "temperature": "1"})
    assert not any("sampling" in key for key in fields_in(pieces))
    assert capsys.readouterr().err.count("is left out") == 2


@pytest.mark.parametrize(("name", "options"), [("▁<EOT>", {}), ("<done>", {"eot_token": "<done>"})])
def test_the_token_that_ends_an_infill_or_a_turn_is_named(pieces, name, options):
    write_json(pieces / "added_tokens.json", {name: 352})
    write_json(pieces / "tokenizer_config.json", LLAMA | options)
    assert fields_in(pieces)["eot_token_id"] == 352


def test_a_multimodal_config_names_its_ids_in_text_config(tmp_path):
    byte_bpe(size=260).save(str(tmp_path / "tokenizer.json"))
    text = {"bos_token_id": 5, "eos_token_id": 6}
    assert vocabulary_in(tmp_path, text_config=text).special == {"bos": 5, "eos": 6}
    assert vocabulary_in(tmp_path, text_config=text, eos_token_id=0).stop_ids == (0,)


def test_an_unknown_pre_tokenizer_gets_no_guess(tmp_path):
    byte_bpe(splitting_on(r"\w+"), 260).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(WrongTarget, match="none that weightmill knows") as refusal:
        fields_in(tmp_path)
    assert "gpt-2" not in str(refusal.value)


def _as_version_2(document):
    """As tokenizers 1.0.1 saves this tokenizer."""
    gpt2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    pattern = {"Regex": {"pattern": gpt2, "syntax": "fancy_regex"}}
    single = [{"ids": [0]}, {"seq": "A"}]
    document.update(
        version="2.0",
        piece_normalizer={"type": "PrefixSpace"},
        pre_tokenizer={"type": "Split", "pattern": pattern},
        post_processor={
            "type": "TemplateProcessing",
            "single": single,
            "pair": [{"seq": "A"}, {"seq": "B", "type_id": 1}],
        },
    )
    document["model"]["byte_level"] = True


def test_the_file_that_tokenizers_1_saves_is_read_and_a_later_one_refused(tmp_path):
    tokenizer, path = byte_bpe(), tmp_path / "tokenizer.json"
    end = tokenizer.id_to_token(0)
    tokenizer.pre_tokenizer.add_prefix_space = True
    tokenizer.post_processor = processors.TemplateProcessing(f"{end} $A", None, [(end, 0)])
    tokenizer.save(str(path))
    clean = vocabulary_in(tmp_path)
    edit_json(path, _as_version_2)
    assert repr(vocabulary_in(tmp_path)) == repr(clean)
    assert Codec(clean).encode("the mill") == tokenizer.encode("the mill").ids
    edit_json(path, lambda document: document.update(role_to_token={"eos_token": end}))
    assert vocabulary_in(tmp_path).stop_ids == (0,)
    edit_json(path, lambda document: document.update(version="3.0"))
    with pytest.raises(WeightmillError, match=r"version is '3\.0'"):
        vocabulary_in(tmp_path)
