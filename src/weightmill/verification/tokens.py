"""The checks of a tokenizer: its vocabulary, and the ids that it gives the prompts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.pieces import parse_model, processor
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.verification.checks import Finding
from weightmill.verification.prompts import PROMPTS
from weightmill.verification.reference import attempting, require_torch

Encode = Callable[[str], Sequence[int]]


class SourceTokenizer(NamedTuple):
    name: str
    encode: Encode


def check_vocabulary(expected: Sequence[bytes], actual: Sequence[bytes]) -> Finding:
    pairs = enumerate(zip(expected, actual, strict=False))
    moved = [number for number, (true, found) in pairs if true != found]
    faults = []
    if len(actual) != len(expected):
        faults.append(f"the output has {len(actual)} tokens, and the source {len(expected)}")
    if moved:
        first = moved[0]
        faults.append(
            f"{len(moved)} tokens differ from the source's, and the first is token {first}: "
            f"{actual[first]!r:.60} for {expected[first]!r:.60}"
        )
    return Finding(faults, {"tokens": len(actual), "differing": len(moved)})


def check_ids(source: SourceTokenizer, runtime: str, encode: Encode) -> Finding:
    faults, count = [], 0
    for name, text in PROMPTS.items():
        expected, found = list(source.encode(text)), list(encode(text))
        count += len(expected)
        if found != expected:
            faults.append(departure(name, expected, found))
    figures = {
        "reference": source.name,
        "runtime": runtime,
        "prompts": len(PROMPTS),
        "same_ids": len(PROMPTS) - len(faults),
        "tokens": count,
    }
    return Finding(faults, figures)


def departure(prompt: str, expected: list[int], found: list[int]) -> str:
    """In words, where two different lists of ids part."""
    place = next(n for n in range(len(expected) + 1) if expected[n : n + 1] != found[n : n + 1])
    return (
        f"prompt '{prompt}' has the ids {found[place : place + 4]} from position {place}, where "
        f"the source gives {expected[place : place + 4]}"
    )


def source_tokenizer(checkpoint: Checkpoint, vocabulary: Vocabulary) -> SourceTokenizer:
    """The source's own files, read by the library that wrote them.

    transformers 5 rebuilds the pipeline of a tokenizer.json from its class, and can lose steps of
    it on the way, so it serves only where the files don't define one.
    """
    if checkpoint.pap is not None:
        return SourceTokenizer("the source .pap", Codec(vocabulary).encode)
    if "tokenizer.json" in checkpoint.companions:
        from tokenizers import Tokenizer

        with attempting("tokenizers cannot load the source's tokenizer.json"):
            text = checkpoint.companions["tokenizer.json"].read_text("utf-8-sig")
            tokenizer = Tokenizer.from_str(text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return SourceTokenizer("tokenizers", lambda text: tokenizer.encode(text).ids)
    for name in ("tokenizer.model", "spiece.model"):
        if name in checkpoint.companions:
            return _sentencepiece(checkpoint.companions[name].read_bytes(), vocabulary)
    require_torch("The reference for vocab.json and merges.txt")
    from weightmill.verification.torch_models import tokenizer_of

    with attempting("transformers cannot load the source's tokenizer"):
        return SourceTokenizer("transformers", tokenizer_of(checkpoint).encode)


def _sentencepiece(data: bytes, vocabulary: Vocabulary) -> SourceTokenizer:
    # Whether a space, BOS and EOS frame the text is declared beside the model, not in it.
    model = parse_model(data)
    model.normalizer_spec.add_dummy_prefix = vocabulary.add_space_prefix
    pieces = processor(model.SerializeToString())
    start = [vocabulary.special["bos"]] if vocabulary.add_bos else []
    end = [vocabulary.special["eos"]] if vocabulary.add_eos else []
    return SourceTokenizer("sentencepiece", lambda text: [*start, *pieces.encode(text), *end])
