"""Continuing a prompt with the model in a file."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError, warn
from weightmill.formats.detect import detect

# Only the last logits of a prompt are wanted, so a long one goes in by pieces.
PROMPT_PIECE = 256
INCOMPLETE = "\ufffd"

RUN_BY = {
    "gguf": "is a GGUF file, which llama.cpp runs: llama-cli -m FILE -p TEXT",
    "whisper": "is a Whisper model, which whisper.cpp runs: whisper-cli -m FILE -f SPEECH.wav",
    "experts": "holds experts only, which mlx_streaming reads beside the rest of their model",
    "checkpoint": (
        "is a checkpoint, not a built model. Build one with: "
        "weightmill build output/model.pap --config source=CHECKPOINT"
    ),
}


@dataclass(frozen=True)
class TextModel:
    feed: Callable[[Sequence[int]], Array]  # logits, of which only the last row is read
    context: int
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    stop_ids: Collection[int]
    start_id: int | None = None  # what an empty prompt stands for


def load(path: Path) -> TextModel:
    kind = detect(path)
    if kind in RUN_BY:
        raise WeightmillError(
            f"{path} {RUN_BY[kind]}. `weightmill run` takes a .pap or an ncnn graph."
        )
    return _load_pap(path) if kind == "pap" else _load_ncnn(path)


def _load_pap(path: Path) -> TextModel:
    from weightmill.formats.pap.read import read_decoder
    from weightmill.runtime.decoder import Runner
    from weightmill.sources.tokenizers.codec import Codec

    model = read_decoder(path)
    runner, vocabulary, codec = Runner(model), model.vocabulary, Codec(model.vocabulary)

    def encode(text: str) -> list[int]:
        # A prompt is the start of a text, so it does not get the token that ends one.
        return codec.encode(text)[: -1 if vocabulary.add_eos else None]

    stop_ids, start_id = vocabulary.stop_ids, vocabulary.special.get("bos")
    return TextModel(runner.advance, runner.context, encode, codec.decode, stop_ids, start_id)


def _load_ncnn(path: Path) -> TextModel:
    from weightmill.formats.ncnn.read import siblings
    from weightmill.runtime.ncnn import GraphRunner
    from weightmill.runtime.ncnn_codec import load_codec

    files = siblings(path)
    runner = GraphRunner(files.graph)
    if not files.tokenizer.exists():
        raise WeightmillError(f"The tokenizer {files.tokenizer} is missing. Build it too.")
    codec = load_codec(files.tokenizer)
    return TextModel(runner.feed, runner.context, codec.encode, codec.decode, codec.stop_ids)


def prompt_ids(model: TextModel, prompt: str) -> list[int]:
    ids = model.encode(prompt)
    if not ids and model.start_id is None:
        raise WeightmillError(
            "The prompt is empty, and this model has no token that starts a text. Give some text "
            "with --prompt."
        )
    if len(ids) > model.context:
        raise WeightmillError(
            f"The prompt has {len(ids)} tokens, and the model's context holds {model.context}. "
            "Shorten it."
        )
    return ids or [model.start_id or 0]


def generate(
    model: TextModel, ids: Sequence[int], count: int, temperature: float = 0.0, seed: int = 0
) -> Iterator[int]:
    """Up to `count` tokens that follow `ids`. A token that ends the text is not among them."""
    random, pending = np.random.default_rng(seed), ids
    for made in range(count):
        if len(ids) + made > model.context:
            warn(f"Stopped after {made} new token(s): the context of {model.context} is full.")
            return
        for start in range(0, len(pending), PROMPT_PIECE):
            logits = model.feed(pending[start : start + PROMPT_PIECE])[-1]
        token = _choose(logits, temperature, random)
        if token in model.stop_ids:
            return
        yield token
        pending = [token]


def _choose(logits: Array, temperature: float, random: np.random.Generator) -> int:
    if not np.isfinite(logits).all():
        raise WeightmillError("The model computes NaN or infinity. Build the file again.")
    if temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    return int(random.choice(len(logits), p=weights / weights.sum()))


def as_text(model: TextModel, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """What the tokens add to the prompt, as soon as each character is whole.

    A token's text depends on those before it, so the sequence is decoded from its start.
    """
    ids = list(prompt)
    text = model.decode(ids)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = model.decode(ids)
        if fresh := text.rstrip(INCOMPLETE)[shown:]:
            shown += len(fresh)
            yield fresh
    yield text[shown:]
