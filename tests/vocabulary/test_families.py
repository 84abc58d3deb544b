"""Each family's tokenizer gets AutoTokenizer's ids in llama.cpp, in each form that it is saved."""

import base64
import json

import pytest
import transformers as tf
from sentencepiece import SentencePieceProcessor
from support import VECTORS, current_llama_cpp
from tokenizer_files import (
    CORPUS,
    SAMPLES,
    byte_bpe,
    sentencepiece_model,
    splitting_on,
    vocabulary_in,
    write_json,
)
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from vocabulary_files import llama_ids, vocabulary_gguf

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf.charsmap import WHITE_SPACE
from weightmill.formats.ncnn.tokenizer import layout
from weightmill.formats.pap.tokenizer import tokenizer_metadata
from weightmill.losses import accepting
from weightmill.sources.tokenizers.byte_level import to_bytes
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.patterns import GPT4O, KIMI, LLAMA3, TEKKEN
from weightmill.sources.tokenizers.pieces import parse_model
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType

ROWS = 1024
TEXT = " ".join(SAMPLES) + "end"
NO_KOREAN = TEXT.replace("물레방아가 돈다", "").replace("が", "").replace("👩‍👩‍👧", "")
UNIGRAM = {
    "model_type": "unigram",
    "vocab_size": 200,
    "byte_fallback": False,
    "normalization_rule_name": "nmt_nfkc",
    "remove_extra_whitespaces": True,
}


def agrees(folder, text=TEXT, reference=None, **config):
    """Hold our codec and llama.cpp to the reference, and return the GGUF's fields."""
    reference = reference or tf.AutoTokenizer.from_pretrained(folder)
    vocabulary, path = vocabulary_in(folder, ROWS, **config), folder / "vocabulary.gguf"
    fields, bare = vocabulary_gguf(path, vocabulary), reference.encode(text, None, False)
    assert llama_ids(path, text) == bare
    assert Codec(vocabulary).encode(text) == reference.encode(text)
    start, end = ([fields[f"{r}_token_id"]] * fields[f"add_{r}_token"] for r in ("bos", "eos"))
    assert start + bare + end == reference.encode(text)
    if "add_sep_token" in fields:  # As llama-server joins a query and a document.
        between = end + [fields["seperator_token_id"]] * fields["add_sep_token"]
        assert start + bare + between + bare + end == reference.encode(text, text)
    return fields


def saved_again(folder, *originals):
    """Leave only what transformers saves."""
    tf.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    for name in originals:
        (folder / name).unlink(missing_ok=True)


def save(folder, tokenizer, **options):
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"} | options)


def bert_files(folder, lowercase=True, strip_accents=None):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=400, special_tokens=names, show_progress=False)
    tokenizer.train_from_iterator(CORPUS[:4], trainer)
    tokenizer.model.save(str(folder))
    options = {"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase}
    write_json(folder / "tokenizer_config.json", options | {"strip_accents": strip_accents})


def test_bert(tmp_path):
    bert_files(tmp_path)
    fields = agrees(tmp_path, f"{NO_KOREAN} [MASK] a[SEP]")
    assert [fields[f"{r}_token_id"] for r in ("padding", "unknown", "bos", "eos")] == [0, 1, 2, 3]
    saved_again(tmp_path, "vocab.txt")
    assert agrees(tmp_path, NO_KOREAN) == fields
    vocabulary = vocabulary_in(tmp_path, ROWS)
    spelled = token_bytes(vocabulary)
    ids = Codec(vocabulary).encode("Millers rivers", special=False)
    assert b"".join(spelled[number] for number in ids) == b" millers rivers"


def test_an_added_word_that_is_also_an_ending_keeps_llama_cpps_tokens_distinct(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nmill\n##ing\n##s\n")
    tokenizer = tf.BertTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["ing"])
    tokenizer.save_pretrained(tmp_path)
    agrees(tmp_path, "milling mills mil")


def test_a_bare_wordpiece_gets_no_id_of_llama_cpps_choice(tmp_path, capsys):
    tokenizer = Tokenizer(models.WordPiece({"mill": 0, "[UNK]": 1, "##s": 2}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    save(tmp_path, tokenizer)
    with accepting(["tokenization"]):
        fields = vocabulary_gguf(tmp_path / "vocabulary.gguf", vocabulary_in(tmp_path, 3))
    assert [fields[f"{role}_token_id"] for role in ("bos", "eos", "seperator", "mask")] == [1] * 4
    assert llama_ids(tmp_path / "vocabulary.gguf", "mills x") == tokenizer.encode("mills x").ids
    assert "always puts [CLS]" in capsys.readouterr().err


@pytest.mark.parametrize(("lowers", "strips"), [(False, False), (True, False), (False, True)])
def test_wordpiece_that_keeps_case_or_accents_needs_the_newer_judge(tmp_path, lowers, strips):
    bert_files(tmp_path, lowers, strips)
    vocabulary, path = vocabulary_in(tmp_path, ROWS), tmp_path / "vocabulary.gguf"
    with pytest.raises(WeightmillError, match=r"in build 9222.*accept=tokenization"):
        vocabulary_gguf(path, vocabulary)
    with accepting(["tokenization"]):
        vocabulary_gguf(path, vocabulary)
    expected = tf.AutoTokenizer.from_pretrained(tmp_path).encode(NO_KOREAN, None, False)
    assert llama_ids(path, NO_KOREAN, current_llama_cpp() / "llama-tokenize") == expected
    assert llama_ids(path, NO_KOREAN) != expected
    vocabulary_gguf(path, vocabulary, "default")


def test_wordpiece_reaches_no_other_format(tmp_path):
    bert_files(tmp_path)
    vocabulary = vocabulary_in(tmp_path, ROWS)
    for write in (layout, lambda vocabulary: tokenizer_metadata(vocabulary, ())):
        with pytest.raises(WrongTarget, match="WordPiece"):
            write(vocabulary)


@pytest.mark.parametrize(
    ("name", "file", "ids", "text"),
    [
        ("XLMRobertaTokenizer", "sentencepiece.bpe.model", {}, "a</s> b"),
        (
            "T5Tokenizer",
            "spiece.model",
            {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
            "a <extra_id_0> b<extra_id_99>",
        ),
    ],
)
def test_unigram_from_its_model_and_from_its_json(tmp_path, name, file, ids, text):
    (tmp_path / file).write_bytes(sentencepiece_model(**UNIGRAM, **ids))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": name})
    text = f"{NO_KOREAN} ｆｕｌｌ ﬁ {text}"
    fields = agrees(tmp_path, text)
    saved_again(tmp_path, file)
    assert agrees(tmp_path, text)["tokens"] == fields["tokens"]


def test_a_unigram_without_a_charsmap_still_splits_at_every_space(tmp_path):
    model = parse_model(sentencepiece_model(**UNIGRAM))
    pieces = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece.piece, piece.score) for piece in model.pieces[3:]]
    tf.XLMRobertaTokenizer(vocab=pieces).save_pretrained(tmp_path)
    agrees(tmp_path, TEXT + "".join(f"{space}mill" for space in WHITE_SPACE))


def test_modernbert(tmp_path):
    tokenizer = byte_bpe()
    tokenizer.add_tokens(["  ", "   "])
    tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 322), ("[SEP]", 323)]
    )
    save(tmp_path, tokenizer, cls_token="[CLS]", sep_token="[SEP]")
    # Whatever ids config.json names, the text is framed as the tokenizer frames it.
    assert agrees(tmp_path, bos_token_id=1, eos_token_id=2)["add_sep_token"] is False


def test_an_embedding_model_may_end_a_text_with_another_token_than_its_eos(tmp_path):
    tokenizer = byte_bpe()
    tokenizer.add_special_tokens(["<stop>"])
    end = tokenizer.id_to_token(0)
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", None, [(end, 0)])
    save(tmp_path, tokenizer, eos_token="<stop>")
    fields = agrees(tmp_path)
    assert (fields["eos_token_id"], fields["eot_token_id"]) == (0, 320)


def llama_pieces(**options):
    model = parse_model(sentencepiece_model(**options))
    return {piece.piece: number for number, piece in enumerate(model.pieces)}


def test_gemma(tmp_path, capsys):
    names = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    names |= {"eos_piece": "<eos>", "bos_piece": "<bos>", "control_symbols": ["<mask>"]}
    vocab = llama_pieces(add_dummy_prefix=False, allow_whitespace_only_pieces=True, **names)
    merges = tf.tokenization_utils_base.generate_merges(vocab)
    tokenizer = tf.GemmaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    markup = ['<|"|>', "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
    tokenizer.add_tokens([*markup, "<|tool_response>", "<tool_response|>", "<turn|>"], True)
    tokenizer.save_pretrained(tmp_path)
    fields = agrees(tmp_path, f"{TEXT}<turn|>\n<|channel> a")
    assert "warning" not in capsys.readouterr().err
    types = dict(zip(fields["tokens"], fields["token_type"], strict=True))
    assert (types["<|channel>"], types["<turn|>"]) == (TokenType.USER_DEFINED, TokenType.CONTROL)


@pytest.mark.parametrize(("marker", "kind"), [("<|turn>", "gemma4"), ("<start_of_turn>", "llama")])
def test_gemma_whose_template_alone_writes_bos(tmp_path, marker, kind):
    names = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    vocab = llama_pieces(add_dummy_prefix=False, eos_piece="<eos>", bos_piece="<bos>", **names)
    tokenizer = tf.GemmaTokenizer(vocab, tf.tokenization_utils_base.generate_merges(vocab))
    tokenizer.add_tokens([marker, "<turn|>"], True)
    tokenizer.save_pretrained(tmp_path)
    path, text = tmp_path / "vocabulary.gguf", f"{marker}user\n{TEXT}<turn|>\n"
    fields = vocabulary_gguf(path, vocabulary_in(tmp_path, ROWS))
    assert (fields["model"], fields["add_bos_token"]) == (kind, True)
    assert tokenizer.encode(text)[0] != 2
    for program in ("llama-tokenize", current_llama_cpp() / "llama-tokenize"):
        assert llama_ids(path, text, program, framed=True) == tokenizer.encode(f"<bos>{text}")


def test_phi3_strips_the_spaces_after_its_markers(tmp_path, capsys):
    vocab = llama_pieces()
    merges = tf.tokenization_utils_base.generate_merges(vocab)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marks)
    plain, stripping = ("<unk>", "<s>", "<|endoftext|>"), ("</s>", "<|user|>", "<|end|>")
    tokenizer.add_special_tokens(
        [AddedToken(name, rstrip=name in stripping, normalized=False) for name in plain + stripping]
    )
    save(tmp_path, tokenizer, eos_token="<|endoftext|>")
    fields = agrees(tmp_path, f"<|user|>\n{TEXT}<|end|>\n<|user|> a<s> b")
    assert fields["general.name"] == "Phi-3"
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"user_defined_symbols": ["[REF_1]", "a|b"]}])
def test_a_mistral_tokenizer_that_transformers_loaded_and_saved(tmp_path, options):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    write_json(tmp_path / "config.json", {"model_type": "mistral"})
    write_json(tmp_path / "tokenizer_config.json", {"add_bos_token": True})
    saved_again(tmp_path, "tokenizer.model")
    assert "\\\\A▁" in (tmp_path / "tokenizer.json").read_text()
    fields = agrees(tmp_path, f" {TEXT}</s>a")
    assert fields["token_type"].count(TokenType.USER_DEFINED) == 2 * bool(options)


@pytest.mark.parametrize("listed", [True, False])
def test_tekken(tmp_path, capsys, listed):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    trained = byte_bpe(size=700, whole_text=True).get_vocab()
    ranked = [to_bytes(token) for token in sorted(trained, key=trained.get)[1:]]
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    document = {
        "config": {"pattern": TEKKEN, "default_vocab_size": 650, "default_num_special_tokens": 30},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(raw).decode(), "token_str": None}
            for rank, raw in enumerate(ranked)
        ],
        "special_tokens": [{"rank": n, "token_str": name} for n, name in enumerate(names)],
    }
    write_json(tmp_path / "tekken.json", document)
    converted = MistralConverter(str(tmp_path / "tekken.json")).converted()
    reference = tf.TokenizersBackend(
        tokenizer_object=converted, bos_token="<s>", add_bos_token=True
    )
    if not listed:
        del document["special_tokens"]
        write_json(tmp_path / "tekken.json", document)
    fields = agrees(tmp_path, f"[INST]{TEXT}[/INST]<SPECIAL_29></s>", reference)
    assert (fields["pre"], fields["eos_token_id"]) == ("tekken", 2)
    assert fields["merges"] == list(
        map(" ".join, json.loads(converted.to_str())["model"]["merges"])
    )
    assert "no chat template" in capsys.readouterr().err


@pytest.mark.parametrize("code", [None, 'pat_str = "|".join({choices})', "pat_str = {pattern!r}"])
def test_kimis_tiktoken_model(tmp_path, code):
    tokenizer = byte_bpe(splitting_on(KIMI), 700, whole_text=True)
    ranked = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    lines = (f"{base64.b64encode(to_bytes(t)).decode()} {n}\n" for n, t in enumerate(ranked))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    markers = ["[BOS]", "[EOS]", f"<|reserved_token_{len(ranked) + 2}|>", "<|im_end|>"]
    tokenizer.add_special_tokens(markers)
    added = {tokenizer.token_to_id(name): {"content": name, "special": True} for name in markers}
    del added[len(ranked) + 2]
    options = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]"}
    write_json(tmp_path / "tokenizer_config.json", options | {"added_tokens_decoder": added})
    if code:
        line = code.format(choices=KIMI.split("|", 2), pattern=KIMI)
        (tmp_path / "tokenization_kimi.py").write_text(f"raise SystemExit\nclass T:\n  {line}")
    reference = tf.TokenizersBackend(tokenizer_object=tokenizer)
    assert agrees(tmp_path, TEXT.lower() + "".join(markers), reference)["pre"] == "kimi-k2"
    (tmp_path / "tokenization_kimi.py").write_text("pat_str = computed()")
    with pytest.raises(WeightmillError, match="does not say how text is split"):
        vocabulary_in(tmp_path, ROWS)


def test_mistrals_versioned_sentencepiece_model_starts_with_bos(tmp_path):
    model = (VECTORS / "llama-gqa/source/tokenizer.model").read_bytes()
    (tmp_path / "tokenizer.model.v3").write_bytes(model)
    expected = SentencePieceProcessor(model_proto=model).encode(TEXT, add_bos=True)
    assert Codec(vocabulary_in(tmp_path, 352)).encode(TEXT) == expected


FALCON = [
    pre_tokenizers.Punctuation("contiguous"),
    pre_tokenizers.ByteLevel(False),
    pre_tokenizers.Digits(False),
    pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
]
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize("steps", [FALCON, [*FALCON[:2], pre_tokenizers.Digits(True)]])
def test_falcon(tmp_path, capsys, steps):
    tokenizer = byte_bpe(pre_tokenizers.Sequence(steps), 900)
    options = {"eos_token": tokenizer.id_to_token(0)}
    save(tmp_path, tokenizer, **options)
    with pytest.raises(WeightmillError, match="splits digits less"):
        vocabulary_gguf(tmp_path / "foreign.gguf", vocabulary_in(tmp_path, ROWS))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.train_from_iterator(CORPUS, trainer)
    save(tmp_path, tokenizer, **options)
    assert agrees(tmp_path)["pre"] == "falcon"
    assert "warning" not in capsys.readouterr().err


def test_tiktokens_own_spelling_of_a_pattern(tmp_path):
    save(tmp_path, byte_bpe(splitting_on(CL100K), 900, whole_text=True), eos_token="<|endoftext|>")
    assert agrees(tmp_path)["pre"] == "dbrx"


@pytest.mark.parametrize(
    ("pattern", "stops", "written"),
    [
        (LLAMA3, ["<|endoftext|>", "<|user|>", "<|observation|>"], [320, 321]),  # GLM-4
        (GPT4O, ["<|return|>", "<|endoftext|>", "<|call|>"], [None, None]),  # gpt-oss
    ],
)
def test_tokens_that_end_a_turn(tmp_path, pattern, stops, written):
    tokenizer = byte_bpe(splitting_on(pattern), ignore_merges=True)
    tokenizer.add_special_tokens(stops)
    save(tmp_path, tokenizer, eos_token=stops[0])
    ids = list(map(tokenizer.token_to_id, stops))
    write_json(tmp_path / "generation_config.json", {"eos_token_id": ids})
    fields = agrees(tmp_path, TEXT + "".join(stops))
    assert [fields.get("eot_token_id"), fields.get("eom_token_id")] == written
