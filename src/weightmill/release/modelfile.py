"""The Modelfile with which Ollama imports a release."""

from collections.abc import Mapping
from typing import Any

from gguf import Keys

from weightmill.errors import warn
from weightmill.release.facts import Facts

_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repeat_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
_STOP_IDS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
# llama.cpp stops at these by their names, so a file need not give their ids.
_STOP_NAMES = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|endoftext|>", "<|end_of_text|>"),
)


def stop_tokens(fields: Mapping[str, Any]) -> tuple[str, ...]:
    tokens = fields.get(Keys.Tokenizer.LIST, ())
    ids = (fields.get(key) for key in _STOP_IDS)
    stops = [tokens[number] for number in ids if isinstance(number, int) and number < len(tokens)]
    named = set(_STOP_NAMES).intersection(tokens)
    if "<|return|>" in named:  # In gpt-oss's format, this only ends one message of an answer.
        named.discard("<|end|>")
    stops = list(dict.fromkeys([*stops, *sorted(named)]))
    # A Modelfile has no escapes, and its parser drops what cannot be printed.
    if unfit := [stop for stop in stops if not stop or not stop.isprintable() or '"' in stop]:
        warn(f"The Modelfile cannot spell the stop token {unfit[0]!r}, and leaves it out.")
    return tuple(stop for stop in stops if stop not in unfit)


def sampling(fields: Mapping[str, Any]) -> dict[str, float]:
    values = {name: fields.get(key) for name, key in _SAMPLING.items()}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def modelfile(facts: Facts) -> str:
    files = (*facts.files[facts.suggested], *filter(None, [facts.projector]))
    lines = [f"FROM ./{name}" for name in files]
    if facts.task == "generate":
        lines += [f'PARAMETER stop "{stop}"' for stop in facts.stops]
        lines += [f"PARAMETER {name} {value:g}" for name, value in facts.sampling.items()]
    return "\n".join([*lines, ""])
