"""The Modelfile with which Ollama imports a release."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import Keys, TokenType

from weightmill.errors import WeightmillError
from weightmill.formats.cards import markdown
from weightmill.formats.gguf.model import GgufModel
from weightmill.release.ollama.builtin import RENDERERS, WITHOUT_PROJECTOR, WRITES_BOS
from weightmill.release.ollama.go import go_template
from weightmill.release.ollama.jinja import Template, as_it_is_asked
from weightmill.release.ollama.pattern import Inexpressible
from weightmill.release.ollama.prompts import Prompts, prompts_of
from weightmill.sources.checkpoints.files import is_unicode
from weightmill.sources.texts import chat_in

_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repeat_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
_STOP_IDS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_ALL_STOP_IDS = "tokenizer.ggml.eos_token_ids"
# llama.cpp stops at these by their names, so a file need not give their ids.
_STOP_NAMES = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|endoftext|>", "<|end_of_text|>"),
)
# The pre-tokenizers for which llama.cpp adds BOS, as for SentencePiece, unless a file says not to.
_ADD_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "tekken", "lfm2")
# A line that names a file to import, wherever it stands.
IMPORT = re.compile(
    r"(?im)^[ \t\ufffd]*(?:from|(?:parameter[ \t]+)?(?:model|adapter|draft))[ \t].*$"
)

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Modelfile:
    instructions: tuple[str, ...] = ()  # all but FROM
    notes: tuple[str, ...] = ()  # sentences of Markdown on what Ollama does otherwise
    refusal: str | None = None  # why there is no Modelfile
    takes_projector: bool = True

    def text(self, files: Sequence[str]) -> str:
        return "".join(
            f"{line}\n" for line in (*(f"FROM ./{f}" for f in files), *self.instructions)
        )


def modelfile(model: GgufModel, fields: Fields, task: str, system: str | None) -> Modelfile:
    """`fields` are the plain values of the model's."""
    try:
        if task not in ("generate", "embed"):
            raise Inexpressible("Ollama runs no model of this kind")
        template = template_of(model, fields) if task == "generate" else None
        prompts = None if template is None else prompts_of(template, model.architecture)
    except Inexpressible as reason:
        if system:
            raise _no_system(f"there can be no Modelfile: {reason}") from None
        return Modelfile(refusal=str(reason))
    if prompts is None and system:
        raise _no_system("the model has no chat template. Name one with chat_template=FILE")
    if task == "embed":
        return Modelfile()
    stops = {stop: _quoted(stop) for stop in _stops(fields, prompts)}
    sampling = {name: fields.get(key) for name, key in _SAMPLING.items()}
    instructions = (
        *(_prompting(prompts, system or None) if prompts else ()),
        *(f"PARAMETER stop {text}" for text in stops.values() if text),
        *(f"PARAMETER {name} {_number(v)}" for name, v in sampling.items() if v is not None),
    )
    unspelt = (
        f"The `Modelfile` cannot spell the stop token {markdown.text(ascii(stop))}."
        for stop, text in stops.items()
        if not text
    )
    notes = (*(prompts.notes if prompts else ()), *unspelt)
    return Modelfile(
        instructions, notes, takes_projector=model.architecture not in WITHOUT_PROJECTOR
    )


def template_of(model: GgufModel, fields: Fields) -> Template | None:
    chat = chat_in(fields)
    if not chat.template:
        if model.architecture in RENDERERS:
            raise Inexpressible("the model has no chat template, and Ollama would apply its own")
        return None
    if fields.get(Keys.Tokenizer.ADD_EOS):
        raise Inexpressible("the tokenizer asks for EOS after a text, so it would end each prompt")
    added = chat.tokens.get("bos_token", "") if adds_bos(model.architecture, fields) else ""
    return as_it_is_asked(Template(chat.template, model.named_tokens or chat.tokens, added))


def adds_bos(architecture: str, fields: Fields) -> bool:
    """Whether Ollama puts BOS before the prompt that it makes for a release's file."""
    is_usual = (
        fields.get(Keys.Tokenizer.MODEL) == "llama" or fields.get(Keys.Tokenizer.PRE) in _ADD_BOS
    )
    return architecture not in WRITES_BOS and bool(fields.get(Keys.Tokenizer.ADD_BOS, is_usual))


def _prompting(prompts: Prompts, system: str | None) -> Iterator[str]:
    if system and not is_unicode(system):
        raise WeightmillError(f"system={system!a:.80} is not UTF-8 text.")
    if system and not prompts.takes_system:
        raise _no_system("the chat template leaves system messages out")
    quoted = _quoted(system) if system else None
    if isinstance(prompts.maker, str):
        if system and not quoted:
            raise _no_system("a Modelfile cannot spell its invisible characters or triple quotes")
        # Its own parser would turn thinking on, and so change the prompt.
        yield from (f"RENDERER {prompts.maker}", "PARSER passthrough")
    else:
        # What SYSTEM cannot spell, the template can.
        template = go_template(prompts.maker, None if quoted else system, prompts.thinking)
        yield f'TEMPLATE """{template}"""'
    if quoted:
        yield f"SYSTEM {quoted}"


def _no_system(reason: str) -> WeightmillError:
    return WeightmillError(f"system is the Modelfile's system prompt, and {reason}.")


def _quoted(text: str) -> str | None:
    """A Modelfile has no escapes, and its parser drops what cannot be printed."""
    is_printable = re.sub("[\n\t]", "", text).isprintable()
    if not text or not is_printable or '"""' in text or IMPORT.search(text):
        return None
    return f'"""{text}"""' if re.search('["\n]', text) else f'"{text}"'


def _number(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{value:g}"


def _stops(fields: Fields, prompts: Prompts | None) -> list[str]:
    tokens = fields.get(Keys.Tokenizer.LIST, ())
    ids = [*(fields.get(key) for key in _STOP_IDS), *fields.get(_ALL_STOP_IDS, ())]
    stops = [tokens[number] for number in ids if isinstance(number, int) and number < len(tokens)]
    named = set(_STOP_NAMES).intersection(tokens)
    if "<|return|>" in named:  # In the harmony format, this only ends one message of an answer.
        named.discard("<|end|>")
    stops = list(dict.fromkeys([*stops, *sorted(named)]))
    # A model that was tuned on the template ends its answers as the template does.
    closing = next(filter(str.strip, prompts.after_answer), "") if prompts else ""
    if not closing or any(stop in closing for stop in stops):
        return stops
    kinds = zip(tokens, fields.get(Keys.Tokenizer.TOKEN_TYPE, ()), strict=False)
    special = (
        token for token, kind in kinds if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    )
    starts = (token for token in special if token.strip() and closing.lstrip().startswith(token))
    return [*stops, max(starts, key=len, default=closing.rstrip())]
