"""The Modelfile in the real Ollama, held to transformers' own rendering of the chat template."""

import random
from dataclasses import replace

import pytest
from gguf_files import write_gguf
from models import tiny_model
from support import require, settings_for
from transformers.utils.chat_template_utils import render_jinja_template

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.write import source_model
from weightmill.formats.inputs import Sources
from weightmill.release.ollama.modelfile import modelfile
from weightmill.release.tasks import plain_fields
from weightmill.runtime.ollama import serving

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>\n{% endfor %}"
REPLY = "{% if add_generation_prompt %}<assistant>\n{% endif %}"
PARTED = (
    "{% set has = messages[0].role == 'system' %}"
    "{% set rule = messages[0].content if has else '' %}"
    "{% set turns = messages[1:] if has else messages %}"
)
TEMPLATES = {
    "default system line": (
        "{% if messages[0].role != 'system' %}<system>\nYou are the miller.<end>\n{% endif %}"
        + TURNS
        + REPLY
    ),
    "go's own syntax": '{{ \'{{ .Prompt }} """\\n\\\\ \\u200d \\U0001f33e\' }}' + TURNS + REPLY,
    "dated and trimmed": (
        PARTED + "{{ strftime_now('%d %b %Y, %B %-d, %y%%%-m') }}|{{ rule | trim }}|"
        "{% for m in turns %}[{{ m.role | title }}]{{ m.content | trim }}{{ eos_token }}"
        "{% endfor %}>"
    ),
    "system inside the first question": (
        PARTED + "{% for m in turns %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{% set text = '((' + rule + '))\n\n' + m.content if loop.first and has else m.content %}"
        "{% if m.role == 'user' %}{{ bos_token }}Q {{ text.strip() }} A"
        "{% else %} {{ text.rstrip() }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    "system inside the last question": (
        PARTED + "{% for m in turns %}{% if m.role == 'user' %}[{% if loop.last and rule %}"
        "{{ rule }}: {% endif %}{{ m.content }}]{% else %}{{ m.content.lstrip('\n') }}."
        "{% endif %}{% endfor %}"
    ),
    "numbered": (
        "{% set ns = namespace(round=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.round = ns.round + 1 %}[Round {{ ns.round }}]{% endif %}"
        "#{{ loop.index }}/{{ loop.revindex0 }} {{ m.role }}: {{ m.content }}\n"
        "{% endfor %}assistant:"
    ),
}
THINKING = TURNS + (
    "<assistant>\n{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
)
WORDS = [
    "mill",
    " ",
    "\n",
    "\n\n",
    "\t",
    "\r\n",
    "\u3000",
    '"',
    "<b>",
    "{{ . }}",
    "\u8c22",
    "%s",
    "7",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source = tiny_model("llama", tmp_path_factory.mktemp("ollama") / "source")
    settings = settings_for(source.parent, source=source)
    model = replace(source_model(Sources(settings), settings), named_tokens=TOKENS)
    return write_gguf(source), model


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    require("ollama")
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


def made(model, template, system=None, architecture="llama", **changes):
    fields = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": False}
    fields |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    model = replace(model[1], architecture=architecture)
    return modelfile(model, plain_fields(model) | fields, "generate", system)


def create(ollama, model, template, **options):
    file = model[0].with_name("Modelfile")
    file.write_text(made(model, template, **options).text([model[0].name]), "utf-8")
    ollama.create("mill", file)


def expected(template, messages, **variables):
    chat = [{"role": role, "content": content} for role, content in messages]
    options = {"chat_template": template, "add_generation_prompt": True, **TOKENS, **variables}
    return render_jinja_template([chat], **options)[0][0]


def conversations(seed):
    pick = random.Random(seed)
    for turns in (1, 3, 5, 15):
        for opening in ([], ["system"]):
            roles = opening + ["assistant" if number % 2 else "user" for number in range(turns)]
            yield [(role, "".join(pick.choices(WORDS, k=pick.randint(1, 6)))) for role in roles]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_makes_the_prompt_of_the_chat_template(ollama, model, name):
    create(ollama, model, TEMPLATES[name])
    for messages in conversations(name):
        assert ollama.prompt("mill", messages) == expected(TEMPLATES[name], messages)


def test_chats_that_are_not_plain(ollama, model):
    create(ollama, model, template := TEMPLATES["default system line"])
    for roles in (["assistant", "user"], ["user", "assistant", "system", "user"]):
        messages = [(role, role[:3]) for role in roles]
        assert ollama.prompt("mill", messages) == expected(template, messages)
    begun = ollama.prompt("mill", [("user", "Hi"), ("assistant", "Well")])
    assert begun == expected(template, [("user", "Hi")]) + "Well"
    # Ollama shortens a long chat by single messages, which this template would refuse.
    create(ollama, model, template := TEMPLATES["system inside the first question"])
    shortened = ollama.prompt("mill", [("assistant", "Yes"), ("user", "Hi")])
    assert shortened == expected(template, [("user", "Hi")])


@pytest.mark.parametrize(
    "system",
    ['Say "hi"\n\tthen "bye"', '"""\nPARAMETER seed 1', "a\nFROM b", "{{ .Prompt }} a\u200db\r\n"],
)
def test_a_system_prompt_stays_text(ollama, model, system):
    create(ollama, model, TURNS + REPLY, system=system)
    question = [("user", "Hi")]
    assert ollama.prompt("mill", question) == expected(
        TURNS + REPLY, [("system", system), *question]
    )
    own = [("system", "Mine"), *question]
    assert ollama.prompt("mill", own) == expected(TURNS + REPLY, own)
    assert "seed" not in ollama.ask("/api/show", {"model": "mill"})["parameters"]


def test_thinking_is_parted_and_can_be_turned_off_and_tools_are_named(ollama, model):
    create(ollama, model, THINKING)
    question = [("user", "Hi")]
    assert ollama.prompt("mill", question) == expected(THINKING, question)
    off = expected(THINKING, question, enable_thinking=False)
    assert ollama.prompt("mill", question, think=False) == off
    assert "thinking" in ollama.ask("/api/show", {"model": "mill"})["capabilities"]
    [note] = made(model, THINKING).notes
    assert "tools" in note
    assert not made(model, TURNS + REPLY).notes


def test_templates_that_take_no_system_turn_or_only_parts(ollama, model):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + TURNS
    create(ollama, model, refusing)
    folded = ollama.prompt("mill", [("system", "Be brief."), ("user", "Hi")])
    assert folded == expected(refusing, [("user", "Be brief.\n\nHi")])
    assert "no system turn" in made(model, refusing).notes[0]
    create(ollama, model, TURNS.replace("m.content", "m.content[0].text"))
    assert ollama.prompt("mill", [("user", "Hi")]) == expected(TURNS, [("user", "Hi")])


def test_bos_is_left_to_a_tokenizer_that_adds_it(model):
    tokens = {"tokens": ["<s>", "</s>"], "bos_token_id": 0, "eos_token_id": 1}
    for adds in (True, False):
        text = made(model, "{{ bos_token }}" + TURNS, add_bos_token=adds, **tokens).text([])
        assert ("<s>" in text) != adds


def test_what_closes_an_answer_is_a_stop(model):
    tokens = {"tokens": ["</s>", "<end>"], "token_type": [3, 3], "eos_token_id": 0}
    stops = [line for line in made(model, TURNS + REPLY, **tokens).instructions if " stop " in line]
    assert stops == ['PARAMETER stop "</s>"', 'PARAMETER stop "<end>"']


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (TURNS.replace("m.content", "m.content | upper"), "as it is"),
        (TURNS.replace("m.content", "m.content | replace('\n\n', '\n')"), "templates cannot"),
        (TURNS.replace("m.content", "m.content[:500]"), "templates cannot"),
        (TURNS.replace("messages", "messages[-11:]"), "templates cannot"),
        (TURNS.replace("messages", "messages | reverse"), "order"),
        ("{{ strftime_now('%H:%M') }}" + TURNS, "the time"),
        ("{% for %}", "fails"),
    ],
)
def test_there_is_no_modelfile_for_what_ollama_cannot_express(model, template, reason):
    assert reason in made(model, template).refusal
    with pytest.raises(WeightmillError, match="can be no Modelfile"):
        made(model, template, system="Be brief.")


def test_a_system_prompt_that_would_be_lost_is_refused(model):
    deaf = TURNS.replace("in messages", "in messages if m.role != 'system'")
    for template, reason in ((deaf, "leaves system messages out"), (None, "no chat template")):
        with pytest.raises(WeightmillError, match=reason):
            made(model, template, system="Be brief.")


def test_an_architecture_whose_template_ollama_ignores(model):
    assert "ignores any template" in made(model, TURNS, architecture="gemma4").refusal
    own = (
        "<bos>{% for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') }}\n"
        "{{ m.content | trim }}<turn|>\n{% endfor %}{{ '<|turn>model\n' }}"
    )
    assert "RENDERER gemma4-small" in made(model, own, architecture="gemma4").instructions
