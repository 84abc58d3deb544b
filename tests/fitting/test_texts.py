"""Calibration and evaluation text, against transformers' rendering."""

import json

import pytest
from models import add_tokenizer

from weightmill.errors import WeightmillError
from weightmill.sources.texts import Chat, chat_in, model_text

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
END = "<|endoftext|>"
CHAT = Chat(TEMPLATE, {"bos_token": END, "eos_token": END}, adds_bos=False)
ASKED = [{"role": "user", "content": "Grüße\u2028C:\\new"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "Yes."}]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.txt", "array.json"])
def test_conversations_are_rendered_as_transformers_does(tmp_path, name):
    from transformers import AutoTokenizer

    tools = [{"type": "function", "function": {"name": "weigh"}}]
    values = [{"messages": ANSWERED, "tools": tools}, {"text": "Plain."}, {"messages": ASKED}]
    lines = "\r\n\r\n".join(json.dumps(value, ensure_ascii=False) for value in values)
    content = json.dumps(values, indent=1) if name == "array.json" else lines
    apply = AutoTokenizer.from_pretrained(add_tokenizer(tmp_path)).apply_chat_template
    options = {"chat_template": TEMPLATE, "tokenize": False}
    first = apply(ANSWERED, tools=tools, **options)
    last = apply(ASKED, add_generation_prompt=True, **options)
    text = model_text(saved(tmp_path, name, "\ufeff" + content), "calibration", CHAT)
    assert text == f"{first}Plain.\n\n{last}"


def test_plain_text_is_kept_even_if_it_starts_as_json(tmp_path):
    path = saved(tmp_path, "a.txt", '{"a": 1}\r\nmore')
    assert model_text(path, "calibration", CHAT) == '{"a": 1}\nmore'


def test_bos_is_left_to_a_tokenizer_that_adds_it(tmp_path):
    fields = {"tokenizer.chat_template": TEMPLATE, "tokenizer.ggml.tokens": ["<s>", "</s>"]}
    fields |= {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 1}
    chat = chat_in(fields | {"tokenizer.ggml.add_bos_token": True})
    path = saved(tmp_path, "a.jsonl", '{"messages": [{"role": "assistant", "content": "x"}]}\n' * 2)
    assert model_text(path, "evaluation", chat) == "[assistant]x</s><s>[assistant]x</s>"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": ', "line 2, is not JSON"),
        ('{"prompt": "a"}', "line 1, has neither .* keys are prompt"),
        ('{"messages": ["a"]}', "list of objects"),
        ('"a"', "not an object"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"text": "a"}\n{"messages": [{"role": "nobody"}]}', "line 2: .*no such role"),
        (" \n", "is empty"),
        ("text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_fault_names_its_line(tmp_path, content, message):
    with pytest.raises(WeightmillError, match=message):
        model_text(saved(tmp_path, "a.jsonl", content), "calibration", CHAT)


def test_a_conversation_needs_a_template(tmp_path):
    path = saved(tmp_path, "a.jsonl", json.dumps({"messages": ASKED}))
    with pytest.raises(WeightmillError, match="chat_template=FILE"):
        model_text(path, "calibration", Chat(None, {}, adds_bos=False))
