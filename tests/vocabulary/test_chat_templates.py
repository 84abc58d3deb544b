"""The renderer of chat templates, held to transformers."""

import pytest
from tokenizer_files import byte_bpe, vocabulary_in
from transformers import PreTrainedTokenizerFast

from weightmill.sources.tokenizers.chat import (
    QUESTION,
    Conversation,
    Unrenderable,
    example_prompt,
    render,
)

MESSAGES = [
    {"role": "system", "content": "Sois bref <b>é</b>."},
    {"role": "user", "content": "Flour?", "name": None},
    {"role": "assistant", "content": "Yes.", "reasoning": "There is some."},
]
TOOLS = [{"type": "function", "function": {"name": "weigh", "parameters": {}}}]
TEMPLATE = """{{ bos_token }}{{ eos_token }}{{ image_token }}{{ pad_token }}{{ tools is none }}
{% for m in messages %}
  {% if m.role == 'system' and skip %}{% continue %}{% endif %}
  {%- generation %}{{ m | tojson(indent=1, sort_keys=true) }}{% endgeneration -%}
{% endfor %}
{{ tools | tojson }}{{ documents is defined }}{% if add_generation_prompt %}>{% endif %}
"""


def test_prompts_are_those_of_transformers(tmp_path):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_bpe(size=300),
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={"image_token": "<image>"},
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(tmp_path)
    conversations = [
        Conversation(MESSAGES),
        Conversation(MESSAGES, False, {"tools": TOOLS, "skip": True}),
    ]
    expected = [
        tokenizer.apply_chat_template(
            each.messages,
            tokenize=False,
            add_generation_prompt=each.add_generation_prompt,
            **each.variables,
        )
        for each in conversations
    ]
    vocabulary = vocabulary_in(tmp_path)
    template = vocabulary.chat_templates["default"]
    assert render(template, vocabulary.named_tokens, conversations) == expected


def test_each_conversation_has_its_own_time_and_its_own_refusal():
    template = "{{ strftime_now('%Y') }}{% if messages %}{{ raise_exception('no') }}{% endif %}"
    year, refusal = render(
        template, {}, [Conversation([], now="2031-02-03"), Conversation(MESSAGES)]
    )
    assert (year, type(refusal), str(refusal)) == ("2031", Unrenderable, "TemplateError: no")


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}"])
def test_a_template_stays_in_its_sandbox(template):
    assert "unsafe" in str(*render(template, {}, [Conversation(MESSAGES)]))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("\n{% if %}", "line 2"),
        ("{{ 'x' * 2**31 }}", "512 MiB"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "3 s"),
    ],
)
def test_a_template_that_is_malformed_or_passes_a_limit_gives_nothing(template, words):
    with pytest.raises(Unrenderable, match=words):
        render(template, {}, [Conversation(MESSAGES)])


def test_a_template_that_refuses_a_system_turn_gets_none():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    assert example_prompt(refusal + "{{ messages[0].content }}", {}) == QUESTION
