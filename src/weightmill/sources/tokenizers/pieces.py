"""A SentencePiece model as a vocabulary."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.tokenizers.declarations import Declarations, read_limited
from weightmill.sources.tokenizers.table import tabulate
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

_UNIGRAM, _BPE = 1, 2


def parse_model(data: bytes, file: object = "The stored tokenizer") -> Any:
    """The model as a protocol buffer message."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = None
    if model is None or not model.pieces:
        raise WeightmillError(
            f"{file} is not a SentencePiece model: it is truncated, or in another format such as "
            "tiktoken's. Put the model's tokenizer.json beside it."
        )
    return model


def processor(data: bytes, file: object = "The stored tokenizer") -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=data)
    except (RuntimeError, ValueError) as error:
        raise WeightmillError(f"{file} is a damaged SentencePiece model: {error}") from None


def piece_scores(path: Path) -> dict[str, float]:
    return {piece.piece: piece.score for piece in parse_model(read_limited(path), path).pieces}


def from_sentencepiece(path: Path, declared: Declarations, rows: int, family: str) -> Vocabulary:
    data = read_limited(path)
    model = parse_model(data, path)
    if model.trainer_spec.model_type not in (_UNIGRAM, _BPE):
        raise WeightmillError(
            f"{path} is a word or character model. Supported are SentencePiece's BPE and Unigram."
        )
    loaded = processor(data, path)
    pieces = [piece.piece for piece in model.pieces]
    # Fine-tunes give reserved pieces new names, and say so only in tokenizer_config.json.
    known = set(pieces)
    for number, token in declared.added.items():
        if number in range(len(pieces)) and token.content not in known:
            pieces[number] = token.content
    own_roles = {role: getattr(loaded, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    declared = replace(
        declared,
        assumed_roles={role: pieces[number] for role, number in own_roles.items() if number >= 0},
    )
    table = tabulate(
        dict(zip(pieces, range(len(pieces)), strict=True)), {}, declared, rows, path.name
    )
    "".join(table.tokens).encode()  # A piece that is not UTF-8 arrives as bytes.
    for number, piece in enumerate(model.pieces):
        if number not in table.added or piece.type == TokenType.UNKNOWN:
            table.types[number] = TokenType(piece.type)

    options = declared.options
    prefix = model.normalizer_spec.add_dummy_prefix and options.get("add_prefix_space") is not False
    # Without the setting, transformers' Llama class is not "legacy", and its general class is.
    legacy = family != "llama" if options.get("legacy") is None else bool(options["legacy"])
    ends = options.get("add_eos_token", declared.tokenizer_class == "T5Tokenizer")
    return Vocabulary(
        kind="unigram" if model.trainer_spec.model_type == _UNIGRAM else "piece_bpe",
        tokens=table.tokens,
        types=tuple(table.types),
        scores=(*(piece.score for piece in model.pieces), *[0.0] * (rows - len(pieces))),
        merges=(),
        definition=None,
        sentencepiece=_without_paths(model),
        special=table.special,
        stop_ids=table.stop_ids,
        add_bos=bool(options.get("add_bos_token")) and "bos" in table.special,
        add_eos=bool(ends) and "eos" in table.special,
        add_space_prefix=prefix,
        chat_templates=declared.chat_templates,
        space_after_special=prefix and legacy,
    )


def _without_paths(model: Any) -> bytes:
    """The trainer records where it read and wrote, which bears on no id."""
    model.trainer_spec.ClearField("input")
    model.trainer_spec.ClearField("model_prefix")
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString(deterministic=True))
