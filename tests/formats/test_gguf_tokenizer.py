"""llama-tokenize gives the ids of the source's tokenizer, or the build is refused."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import vocabulary_files
from gguf_files import fields_of, write_gguf
from models import END, QWEN_SPLIT, tiny_model
from sentencepiece import SentencePieceProcessor
from support import ROOT, current_llama_cpp, require
from tokenizer_files import SAMPLES, byte_bpe, sentencepiece_model, splitting_on, write_json
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf import splitting as gguf_splitting
from weightmill.runtime import llama_cpp

ROWS = 2048
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
PATTERNS = {known[0].name: patterns for patterns, known in gguf_splitting.KNOWN.items()}
FRAGMENTS = [*"aBéÉяЯ水の한कि\u03011²  \n\t\xa0\u3000./$+~🦙—_", "23", "  ", "\r\n", "'s", "'T"]
WHOLE_WORDS = ("llama-bpe", "tekken", "youtu")
INEXACT_AT = {
    "tekken": "ÉЯि\u0301",
    "gpt-4o": "ÉЯि\u0301",
    "deepseek-coder": "\xa0\u3000",
    "deepseek-llm": "\xa0\u3000",
    "deepseek-v3": "~",
    "kimi-k2": "BÉЯ'Tि\u0301",
    "youtu": "BÉЯ'Tि\u0301",
    "tiny_aya": "BÉЯ'Tि\u0301123²",
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("weights"), vocab_size=ROWS)


@pytest.fixture
def source(weights, tmp_path):
    return shutil.copytree(weights, tmp_path / "source")


def with_tokenizer(source, tokenizer, **settings):
    tokenizer.save(str(source / "tokenizer.json"))
    return write_gguf(source, **settings)


def with_pieces(source, model, **options):
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.model").write_bytes(model)
    write_json(source / "tokenizer_config.json", options)
    return write_gguf(source)


def llama_ids(path, samples=SAMPLES):
    require(llama_cpp.TOKENIZE)
    return [llama_cpp.tokenize(path, text) for text in samples]


def source_ids(tokenizer, samples=SAMPLES):
    return [tokenizer.encode(text).ids for text in samples]


@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "ignore_merges"),
    [
        ("gpt-2", BYTES, False),
        ("smollm", pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES]), False),
        ("qwen2", splitting_on(QWEN_SPLIT), False),
        ("dbrx", splitting_on(*PATTERNS["llama-bpe"], behavior="removed", invert=True), False),
        *(
            (name, splitting_on(*patterns), name in WHOLE_WORDS)
            for name, patterns in PATTERNS.items()
        ),
    ],
)
def test_each_known_splitting_gives_the_same_ids(
    source, capsys, name, pre_tokenizer, ignore_merges
):
    tokenizer = byte_bpe(pre_tokenizer, 900, whole_text=True, ignore_merges=ignore_merges)
    path = with_tokenizer(source, tokenizer)
    assert fields_of(path)["tokenizer.ggml.pre"] == name
    assert "warning" not in capsys.readouterr().err
    samples = [text.lower() for text in SAMPLES] if "B" in INEXACT_AT.get(name, "") else SAMPLES
    if name == "tiny_aya":
        samples = ["".join(c for c in text if not c.isnumeric()) for text in samples]
    assert llama_ids(path, samples) == source_ids(tokenizer, samples)


@pytest.mark.parametrize("name", PATTERNS)
def test_on_random_text_both_judges_differ_only_at_the_documented_limits(source, name):
    pairs = [first + second for first in FRAGMENTS for second in FRAGMENTS]
    whole = name in WHOLE_WORDS
    tokenizer = byte_bpe(splitting_on(*PATTERNS[name]), ROWS, True, pairs, ignore_merges=whole)
    safe = [fragment for fragment in FRAGMENTS if fragment not in INEXACT_AT.get(name, "")]
    text = "".join(random.Random(0).choices(safe, k=10_000))
    path = with_tokenizer(source, tokenizer)
    for program in ("llama-tokenize", current_llama_cpp() / "llama-tokenize"):
        assert vocabulary_files.llama_ids(path, text, program) == tokenizer.encode(text).ids


def test_the_patterns_are_those_that_transformers_writes():
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    assert PATTERNS["llama-bpe"] == (TikTokenConverter().pattern,)
    assert PATTERNS["qwen2"] == (tokenization_qwen2.PRETOKENIZE_REGEX,)
    assert PATTERNS["qwen35"] == (tokenization_qwen3_5.PRETOKENIZE_REGEX,)


def test_a_wrong_name_would_show(source):
    tokenizer = byte_bpe(BYTES, 900, whole_text=True)
    path = with_tokenizer(source, tokenizer, gguf_pre_tokenizer="smollm")
    assert llama_ids(path) != source_ids(tokenizer)


def test_an_edited_vocabulary_with_added_tokens_and_bos(source):
    tokenizer = byte_bpe(BYTES, 400)
    tokenizer.add_special_tokens(["<|user|>"])
    tokenizer.add_tokens(["größer", "two spaces"])
    tokenizer.post_processor = processors.TemplateProcessing(f"{END} $A", None, [(END, 0)])
    samples = [*SAMPLES, f"<|user|> hello{END}there"]
    assert llama_ids(with_tokenizer(source, tokenizer), samples) == source_ids(tokenizer, samples)


def test_a_tokenizer_without_merges_loads(source):
    tokenizer = byte_bpe(BYTES, 257)
    assert llama_ids(with_tokenizer(source, tokenizer)) == source_ids(tokenizer)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False},
        {
            "model_type": "unigram",
            "vocab_size": 200,
            "byte_fallback": False,
            "normalization_rule_name": "nmt_nfkc",
            "remove_extra_whitespaces": True,
        },
    ],
)
def test_sentencepiece_gives_the_same_ids(source, capsys, options):
    model = sentencepiece_model(**options)
    path = with_pieces(source, model, add_bos_token=True)
    assert "warning" not in capsys.readouterr().err
    assert llama_ids(path) == SentencePieceProcessor(model_proto=model).encode(
        list(SAMPLES), add_bos=True
    )


def test_a_llama_tokenizer_json_without_its_sentencepiece_model(source):
    from transformers import AutoTokenizer

    with_pieces(source, sentencepiece_model(), tokenizer_class="LlamaTokenizer")
    tokenizer = AutoTokenizer.from_pretrained(source).backend_tokenizer
    (source / "tokenizer.model").unlink()
    assert llama_ids(with_tokenizer(source, tokenizer)) == source_ids(tokenizer)


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        splitting_on(r"\w+"),
        splitting_on(),
        splitting_on(QWEN_SPLIT, behavior="merged_with_next"),
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        pre_tokenizers.Sequence([pre_tokenizers.Digits(False), BYTES]),
    ],
)
def test_an_unknown_splitting_is_refused_until_one_is_named(source, pre_tokenizer):
    tokenizer = byte_bpe(pre_tokenizer)
    with pytest.raises(WrongTarget, match=r"pre-tokenizer.*ByteLevel.*gguf_pre_tokenizer"):
        with_tokenizer(source, tokenizer)
    path = with_tokenizer(source, tokenizer, gguf_pre_tokenizer="falcon")
    assert fields_of(path)["tokenizer.ggml.pre"] == "falcon"


def test_a_normalizer_that_llama_cpp_lacks_is_refused(source):
    tokenizer = byte_bpe()
    tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(WrongTarget, match="Lowercase"):
        with_tokenizer(source, tokenizer)


def test_what_published_tokenizers_have_gets_no_warning(source, capsys):
    tokenizer = byte_bpe(ignore_merges=True)  # to no effect: its merges make every token
    tokenizer.normalizer = normalizers.NFC()
    marks = [AddedToken("<mask>", lstrip=True), AddedToken("<a>", rstrip=True)]
    tokenizer.add_special_tokens(marks)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"<mask> {END} $A", None, [("<mask>", 320), (END, 0)]
    )
    (source / "chat_template.jinja").write_text(f"<mask>{END}<a>{{{{ messages[1].content }}}}")
    path, prompt = with_tokenizer(source, tokenizer), [f"<mask>{END}<a>{SAMPLES[2]}"]
    assert llama_ids(path, prompt) == [tokenizer.encode(prompt[0], add_special_tokens=False).ids]
    assert "warning" not in capsys.readouterr().err


def _whole_word(tokenizer, source):
    document = json.loads(tokenizer.to_str())
    document["model"]["vocab"]["millstone"] = 320
    document["model"]["ignore_merges"] = True
    return Tokenizer.from_str(json.dumps(document))


def _compatible(tokenizer, source):
    tokenizer.normalizer = normalizers.NFKC()


def _stripping_word(tokenizer, source):
    tokenizer.add_tokens([AddedToken("millstone", rstrip=True)])


def _stripping_marker(tokenizer, source):
    tokenizer.add_special_tokens([AddedToken("<end>", rstrip=True)])
    (source / "chat_template.jinja").write_text("{{ messages[1].content }}<end>\n.")


def _two_starts(tokenizer, source):
    tokenizer.post_processor = processors.TemplateProcessing(f"{END} {END} $A", None, [(END, 0)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_whole_word, "ignore_merges, which shows on 'millstone'"),
        (_compatible, "NFKC"),
        (_stripping_word, "rstrip"),
        (_stripping_marker, "rstrip"),
        (_two_starts, "only with BOS and EOS"),
    ],
)
def test_other_ids_are_refused_unless_accepted(source, change, cause):
    tokenizer = byte_bpe()
    tokenizer = change(tokenizer, source) or tokenizer
    with pytest.raises(WeightmillError, match=f"{cause}.*accept=tokenization"):
        with_tokenizer(source, tokenizer)
    path = write_gguf(source, accept="tokenization")
    text = ["millstone <end>\n\ufb01"]
    assert llama_ids(path, text) != source_ids(tokenizer, text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"remove_extra_whitespaces": True}, "extra spaces"),
        ({"byte_fallback": False, "vocab_size": 200}, "256 byte tokens"),
        ({"model_type": "unigram"}, "no byte fallback"),
    ],
)
def test_sentencepiece_differences_are_refused(source, options, cause):
    with pytest.raises(WeightmillError, match=f"{cause}.*accept=tokenization"):
        with_pieces(source, sentencepiece_model(**options))


def test_a_stop_token_without_room_is_refused(source):
    tokenizer = byte_bpe()
    tokenizer.add_special_tokens(["<a>", "<b>", "<c>"])
    write_json(source / "generation_config.json", {"eos_token_id": [320, 321, 322]})
    with pytest.raises(WeightmillError, match=r"run past '<c>'.*accept=stop_tokens"):
        with_tokenizer(source, tokenizer)


def test_special_tokens_and_templates_are_carried_whatever_the_hash_seed(source):
    tokenizer = byte_bpe()
    tokenizer.add_special_tokens(["<pad>", "<stop>", "<|im_end|>"])
    templates = [{"name": name, "template": f"{name}!"} for name in ("tool use", "default", *"abc")]
    write_json(
        source / "tokenizer_config.json",
        {"eos_token": END, "pad_token": "<pad>", "chat_template": templates},
    )
    write_json(source / "generation_config.json", {"eos_token_id": [0, 322, 321]})
    path = with_tokenizer(source, tokenizer)
    fields = fields_of(path)
    assert fields["tokenizer.ggml.eos_token_id"] == 0
    assert fields["tokenizer.ggml.padding_token_id"] == 320
    assert fields["tokenizer.ggml.eot_token_id"] == 321
    assert list(fields["tokenizer.ggml.eos_token_ids"]) == [0, 321, 322]
    assert fields["tokenizer.ggml.add_bos_token"] is False
    assert fields["tokenizer.ggml.token_type"][319:324] == [1, 3, 3, 3, 5]
    assert fields["tokenizer.chat_template"] == "default!"
    assert fields["tokenizer.chat_template.tool_use"] == "tool use!"
    assert fields["tokenizer.chat_templates"] == ["a", "b", "c", "tool_use"]
    code = "import gguf_files, pathlib; gguf_files.write_gguf(pathlib.Path.cwd(), 'again.gguf')"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-c", code], cwd=source, env=environment, check=True)
    assert path.with_name("again.gguf").read_bytes() == path.read_bytes()
