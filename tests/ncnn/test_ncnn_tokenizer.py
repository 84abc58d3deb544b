"""model_tokenizer.bin and its codec, against sentencepiece and tokenizers."""

import json
import shutil
import struct
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import END, TEXT, tiny_model
from sentencepiece import SentencePieceProcessor
from support import VECTORS, build, settings_for
from tokenizers import Tokenizer, pre_tokenizers

from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources
from weightmill.formats.ncnn import read as ncnn_reader
from weightmill.formats.ncnn import tokenizer as ncnn_tokenizer
from weightmill.runtime.ncnn_codec import load_codec
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

TARGET = "model_tokenizer.bin"
MHA = VECTORS / "llama-mha" / "source"
WORDS = st.lists(st.sampled_from([*TEXT.split(), "🌾", "Ω≠", "tttt", "aaaaa"]), min_size=1)


def records(path):
    """As llama2.c reads them."""
    data, place, found = path.read_bytes(), 4, []
    while place < len(data):
        score, length = struct.unpack_from("<fI", data, place)
        place += 8 + length
        found.append((score, data[place - length : place]))
    assert struct.unpack_from("<I", data) == (max(len(text) for _, text in found),)
    return found


@pytest.fixture(scope="module")
def piece_codec(tmp_path_factory):
    return load_codec(build(tmp_path_factory.mktemp("pieces"), TARGET, source=MHA))


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    source = tiny_model("llama", folder / "source", vocab_size=352)
    return source, build(folder, TARGET, source=source)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(WORDS)
def test_pieces_give_sentencepieces_ids(piece_codec, words):
    text = " ".join(words)
    ids = piece_codec.encode(text)
    assert ids == [1, *SentencePieceProcessor(str(MHA / "tokenizer.model")).encode(text)]
    assert piece_codec.decode([*ids, *piece_codec.stop_ids]) == text


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(WORDS)
def test_byte_level_gives_the_ids_of_its_bpe_without_pre_splitting(byte_level, words):
    source, path = byte_level
    reference = Tokenizer.from_file(str(source / "tokenizer.json"))
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = f"{' '.join(words)}{END} the"
    codec = load_codec(path)
    assert codec.encode(text) == reference.encode(text).ids
    assert codec.decode(codec.encode(text)) == text


def test_byte_level_has_raw_bytes_falling_scores_and_a_record_per_row(byte_level):
    source, path = byte_level
    found = records(path)
    assert len(found) == 352
    assert {bytes([byte]) for byte in range(256)} <= {text for _, text in found}
    model = json.loads((source / "tokenizer.json").read_bytes())["model"]
    scores = [found[model["vocab"][left + right]][0] for left, right in model["merges"]]
    assert scores == sorted(set(scores), reverse=True)


def test_the_reader_spells_tokens_as_text(tmp_path):
    tokens = ncnn_reader.read(build(tmp_path, TARGET, source=MHA)).tokens
    assert tokens[:259] == (b"<unk>", b"<s>", b"</s>", *(bytes([byte]) for byte in range(256)))


def test_it_needs_no_family(tmp_path):
    source = shutil.copytree(MHA, tmp_path / "source", copy_function=shutil.copyfile)
    (source / "config.json").write_text('{"model_type": "unheard_of"}')
    plain = build(tmp_path / "plain", TARGET, source=MHA)
    assert build(tmp_path, TARGET, source=source).read_bytes() == plain.read_bytes()


def test_an_adapter_that_resizes_the_embedding_gets_a_record_per_row(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MHA)
    model.resize_token_embeddings(360, mean_resizing=False)
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    assert len(records(build(tmp_path, TARGET, source=MHA, adapter=tmp_path / "adapter"))) == 360


@pytest.mark.hub
def test_t5_has_the_pieces_and_scores_of_its_sentencepiece_model(tmp_path, capfd):
    source = "google-t5/t5-small"
    found = records(build(tmp_path, TARGET, source=source))
    folder = Sources(settings_for(tmp_path, source=source)).source.folder
    pieces = SentencePieceProcessor(str(folder / "spiece.model"))
    expected = [
        (pieces.get_score(number), pieces.id_to_piece(number).replace("▁", " ").encode())
        for number in range(pieces.vocab_size())
    ]
    expected[pieces.eos_id()] = (0.0, b"\n</s>\n")
    assert found[:32_000] == expected
    assert (len(found), found[32_099][1]) == (32_128, b"<extra_id_0>")
    assert "Unigram" in capfd.readouterr().err


def test_differences_from_the_runtimes_command_line_are_warned_of(tmp_path, byte_level, capfd):
    build(tmp_path, TARGET, source=byte_level[0])
    warnings = capfd.readouterr().err
    for words in ("32,000", "BOS 1", "3 to 258", "no pre-splitting"):
        assert words in warnings
    build(tmp_path, "model.ncnn.param", source=byte_level[0])
    assert "32,000" in capfd.readouterr().err


def llama2_like(*first):
    tokens = (*first, *(f"<0x{byte:02X}>" for byte in range(256)), *map(str, range(31_741)))
    types, scores = (TokenType.NORMAL,) * 32_000, (0.0,) * 32_000
    special = {"bos": 1, "eos": 2}
    return Vocabulary("piece_bpe", tokens, types, scores, (), None, b"", special, add_bos=True)


def test_a_vocabulary_like_llama_2s_gets_no_warning(capfd):
    ncnn_tokenizer.layout(llama2_like("<unk>", "<s>", "</s>"))
    assert capfd.readouterr().err == ""


def test_bos_and_eos_are_spelled_alike_whatever_their_names(tmp_path):
    (export,) = ncnn_tokenizer.layout(llama2_like("<unk>", "<bos>", "<eos>"))
    (tmp_path / TARGET).write_bytes(export.data)
    assert [text for _, text in records(tmp_path / TARGET)[1:3]] == [b"\n<s>\n", b"\n</s>\n"]


def test_an_id_beyond_the_file_is_refused(piece_codec):
    with pytest.raises(WeightmillError, match="no token 352"):
        piece_codec.decode([352])


@pytest.mark.parametrize("change", [{"add_bos": False}, {"kind": "unigram"}])
def test_what_the_command_line_would_run_with_other_ids_is_refused(change):
    with pytest.raises(WeightmillError, match="accept=runtime_limits"):
        ncnn_tokenizer.layout(replace(llama2_like("<unk>", "<s>", "</s>"), **change))
