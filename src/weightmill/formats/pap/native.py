"""The one model that version 1 of .pap holds: whether a source is it, and its tokenizer."""

from collections.abc import Iterator

from weightmill.formats.pap.tokenizer import Tokens, damaged
from weightmill.models.decoder.model import DecoderConfig, beyond
from weightmill.sources.tokenizers.byte_level import ALPHABET, from_bytes
from weightmill.sources.tokenizers.stages import BYTE_DECODER, steps
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

# Version 1 does not record which token ends a text, so a reader can only go by these names.
END_NAMES = ("<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "[EOS]")


def model_misfits(config: DecoderConfig) -> Iterator[str]:
    """What the model has that pmai would not compute."""
    experts = config.experts
    multipliers = config.embedding_multiplier, config.residual_multiplier, config.logits_divisor
    features = {
        "rotary positions": config.rope,
        "layer norms": config.norm != "rms",
        f"the {config.activation} activation": config.activation != "gelu_tanh",
        "gated feed-forward layers": config.gated,
        "grouped heads": config.n_kv_head != config.n_head,
        "a head size of its own": config.head_dim * config.n_head != config.d_model,
        "biases": config.biases,
        "Q and K norms": config.qk_norm,
        "a sliding window": any(config.sliding_windows),
        "renormalised routing": experts and experts.renormalise,
        "shared experts": experts and experts.d_shared,
        "multipliers": config.attention_scale is not None or set(multipliers) != {1.0},
    }
    yield from (feature for feature, present in features.items() if present)
    yield from beyond(config)


def tokenizer_misfit(vocabulary: Vocabulary) -> str | None:
    """Why plain byte-level BPE over the whole text would give other tokens."""
    definition = vocabulary.definition
    if vocabulary.kind != "byte_bpe" or definition is None:
        return "a tokenizer that is not byte-level BPE"
    splitting = steps(definition, "pre_tokenizer")
    if steps(definition, "normalizer"):
        return "a tokenizer that normalises text"
    if [(step["type"], step.get("use_regex")) for step in splitting] != [("ByteLevel", False)]:
        return "a tokenizer that splits text before merging"
    if vocabulary.add_space_prefix or steps(definition, "post_processor"):
        return "a tokenizer that adds to the text"
    if definition["model"].get("ignore_merges"):
        return "a tokenizer that matches whole words before merging"
    if TokenType.USER_DEFINED in vocabulary.types:
        return "added tokens that are not special"
    made = _made(vocabulary)
    types = dict(zip(vocabulary.tokens, vocabulary.types, strict=True))
    if any(types.get(token) != TokenType.NORMAL for token in made):
        return "a tokenizer without a plain token for each byte and merge"
    distinct = set(made)
    if len(distinct) < len(made) or not all(map(distinct.issuperset, vocabulary.merges)):
        return "merges that do not each make a new token out of bytes"
    return None


def _made(vocabulary: Vocabulary) -> list[str]:
    return [*ALPHABET, *map("".join, vocabulary.merges)]


def renumbering(vocabulary: Vocabulary) -> list[int]:
    """The source's ids in the file's order: the bytes, what each merge makes, then the rest."""
    ids = {token: number for number, token in enumerate(vocabulary.tokens)}
    first = [ids[token] for token in _made(vocabulary)]
    return first + sorted(set(range(len(vocabulary.tokens))).difference(first))


def native_vocabulary(tokens: Tokens, label: str) -> Vocabulary:
    raw = tokens.raw
    made = [bytes([byte]) for byte in range(256)]
    for first, second in tokens.merges:
        number = len(made)
        sound = number < len(raw) and max(first, second) < 256 + len(tokens.merges)
        if not sound or raw[number] != raw[first] + raw[second]:
            raise damaged(label, f"merge {number - 256} does not make token {number}")
        made.append(raw[number])
    if list(raw[:256]) != made[:256] or len(set(made)) < len(made):
        raise damaged(label, "its tokens are not the 256 bytes and then a new one for each merge")
    names = list(map(from_bytes, made))
    merges = tuple((names[first], names[second]) for first, second in tokens.merges)
    further = [_further_token(token) for token in raw[len(made) :]]
    ends = tuple(n for n, (name, _) in enumerate(further, len(made)) if name in END_NAMES)
    return Vocabulary(
        kind="byte_bpe",
        tokens=(*names, *(name for name, _ in further)),
        types=(*[TokenType.NORMAL] * len(made), *(kind for _, kind in further)),
        scores=tuple(float(min(0, 255 - number)) for number in range(len(raw))),
        merges=merges,
        # The further tokens are never produced, so the definition leaves them out.
        definition={
            "version": "1.0",
            "added_tokens": [],
            "normalizer": None,
            "pre_tokenizer": {**BYTE_DECODER, "add_prefix_space": False, "use_regex": False},
            "post_processor": None,
            "decoder": BYTE_DECODER,
            "model": {
                "type": "BPE",
                "vocab": dict(zip(names, range(len(names)), strict=True)),
                "merges": list(map(list, merges)),
            },
        },
        sentencepiece=None,
        special={"eos": ends[0]} if ends else {},
        stop_ids=ends,
    )


def _further_token(raw: bytes) -> tuple[str, TokenType]:
    try:
        return raw.decode(), TokenType.CONTROL
    except UnicodeDecodeError:
        return from_bytes(raw), TokenType.NORMAL
