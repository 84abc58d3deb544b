"""chat_template, eos_token, an adapter's small files and a mended pattern reach every output."""

import json
import shutil

import pytest
import transformers as tf
from adapters import tiny_adapter
from gguf_files import fields_of
from models import tiny_model
from planting import chat_model, failed, judge, verified
from support import build, require, run
from tokenizer_files import SAMPLES, byte_bpe, splitting_on, write_json
from tokenizers import Tokenizer
from vocabulary_files import llama_ids

from weightmill.errors import WeightmillError
from weightmill.formats.pap.read import read_decoder
from weightmill.sources.tokenizers.patterns import LLAMA3, TEKKEN

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
EOS, EOS_ID, OLD_STOPS = "<|pad|>", 323, {0, 322, 324}
SMALL = {"verify_memory": "1MB"}  # so that no model runs


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat") / "source")


@pytest.fixture
def chosen(tmp_path):
    (tmp_path / "mine.jinja").write_text(TEMPLATE)
    return {"chat_template": tmp_path / "mine.jinja", "eos_token": EOS}


def held_by(path):
    """The templates, the EOS and the stop ids, as the output's own reader finds them."""
    if path.suffix == ".gguf":
        fields = fields_of(path)
        templates = [text for key, text in fields.items() if "chat_template" in key]
        stops = fields["tokenizer.ggml.eos_token_ids"]
        return templates, fields["tokenizer.ggml.eos_token_id"], set(stops)
    if path.suffix == ".pap":
        found = read_decoder(path).vocabulary
        return list(found.chat_templates.values()), found.special["eos"], set(found.stop_ids)
    tokenizer = tf.AutoTokenizer.from_pretrained(path)
    stops = tf.GenerationConfig.from_pretrained(path).eos_token_id
    return [tokenizer.chat_template], tokenizer.eos_token_id, set(stops)


@pytest.mark.parametrize("target", ["model.gguf", "model.pap", "bf16", "mlx", "vllm"])
def test_the_settings_reach_the_output_and_verification(tmp_path, source, chosen, target):
    assert failed(verified(tmp_path, target, source=source, **chosen, **SMALL)) == set()
    path = tmp_path / "output" / target
    assert held_by(path) == ([TEMPLATE], EOS_ID, {EOS_ID, *OLD_STOPS})
    assert failed(judge(tmp_path, target, source=source, **SMALL))
    recorded = json.loads(path.with_name(f"{target}.provenance.json").read_bytes())
    assert recorded["settings"]["eos_token"] == EOS
    assert recorded["inputs"]["chat_template"]["files"]


@pytest.mark.parametrize("kind", ["model.gguf", "model.pap"])
def test_the_settings_apply_to_a_file_as_the_source(tmp_path, source, chosen, kind):
    first = build(tmp_path / "first", kind, source=source, dtype="f32")
    path = build(tmp_path, kind, source=first, dtype="f32", **chosen, accept="stop_tokens")
    assert held_by(path) == ([TEMPLATE], EOS_ID, {EOS_ID, *OLD_STOPS})


def test_llama_cpp_stops_at_the_chosen_token(tmp_path, source, chosen):
    path = build(tmp_path, "model.gguf", source=source, **chosen)
    said = run([require("llama-tokenize"), "-m", path, "-p", "a"]).text
    assert f"- {EOS_ID} ('{EOS}')" in said.partition("all EOG tokens")[2]


@pytest.mark.parametrize("files", ["whole", "options", "generation"])
def test_an_adapters_files_come_before_the_bases(tmp_path, source, files):
    base, lora = shutil.copytree(source, tmp_path / "base"), tmp_path / "lora"
    write_json(base / "special_tokens_map.json", {"eos_token": "<|endoftext|>"})
    tiny_adapter(base, lora, target_modules=["q_proj"])
    if files == "whole":
        tokenizer = tf.AutoTokenizer.from_pretrained(source, eos_token=EOS)
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(lora)
    else:
        write_json(lora / "tokenizer_config.json", {"eos_token": EOS, "chat_template": TEMPLATE})
    stops = {EOS_ID, *OLD_STOPS}
    if files == "generation":
        stops = {EOS_ID, 0}
        write_json(lora / "generation_config.json", {"eos_token_id": list(stops), "top_k": 7})
    for target in ("model.gguf", "bf16", "mlx"):
        path = build(tmp_path, target, source=base, adapter=lora)
        assert held_by(path) == ([TEMPLATE], EOS_ID, stops)
    assert tf.AutoTokenizer.from_pretrained(path).bos_token == "<|begin|>"
    top_k = fields_of(path.with_name("model.gguf"))["general.sampling.top_k"]
    assert top_k == (7 if files == "generation" else 20)


@pytest.mark.parametrize(
    ("template", "eos", "words"),
    [
        (b"{% for m in messages %}", EOS, "cannot be rendered: line 1"),
        (b"chatml", EOS, "leaves the user's words out"),
        (TEMPLATE.encode("utf-16"), EOS, "not UTF-8"),
        (None, EOS, "missing"),
        (TEMPLATE.encode(), "<|don|>", r"Did you mean '<\|done\|>'"),
        (TEMPLATE.encode(), "a", "no special or added token"),
    ],
)
def test_a_bad_value_is_refused(tmp_path, source, template, eos, words):
    path = tmp_path / "mine.jinja"
    if template is not None:
        path.write_bytes(template)
    with pytest.raises(WeightmillError, match=words):
        build(tmp_path, "bf16", source=source, chat_template=path, eos_token=eos)


@pytest.mark.parametrize("has_tekken", [True, False])
def test_the_pattern_that_mistrals_json_has_by_mistake_is_mended(tmp_path, has_tekken):
    source, text = tiny_model("mistral", tmp_path / "source", vocab_size=1024), " ".join(SAMPLES)
    tokenizer = byte_bpe(splitting_on(LLAMA3), 900, whole_text=True, ignore_merges=True)
    if has_tekken:
        write_json(source / "tekken.json", {"vocab": [], "config": {"pattern": TEKKEN}})
    else:
        tokenizer.add_special_tokens(["[INST]", "[/INST]", "<SPECIAL_999>"])
    tokenizer.save(str(source / "tokenizer.json"))
    mistaken, tokenizer.pre_tokenizer = tokenizer.encode(text).ids, splitting_on(TEKKEN)
    assert failed(verified(tmp_path, "model.gguf", source=source)) == set()
    copied = Tokenizer.from_file(str(build(tmp_path, "mlx", source=source) / "tokenizer.json"))
    for ids in (llama_ids(tmp_path / "output/model.gguf", text), copied.encode(text).ids):
        assert ids == tokenizer.encode(text).ids != mistaken
