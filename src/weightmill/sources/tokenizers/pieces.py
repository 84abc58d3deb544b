"""A SentencePiece model as a vocabulary."""

from base64 import b64encode
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.losses import refuse
from weightmill.sources.tokenizers.declarations import Added, Declarations, read_limited
from weightmill.sources.tokenizers.plain_files import cls_and_sep
from weightmill.sources.tokenizers.spelling import SPACE
from weightmill.sources.tokenizers.stages import joined
from weightmill.sources.tokenizers.stripping import felt_stripping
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


def from_sentencepiece(path: Path, declared: Declarations, rows: int, implied: str) -> Vocabulary:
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
        added={**_sentinels(declared, pieces, rows), **declared.added},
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
    template = declared.chat_templates.get("default")
    if name := felt_stripping(table.added.values(), template, table.named):
        refuse(
            "tokenization",
            f"The token {name!r} has lstrip, rstrip or single_word, which {path.name} alone cannot "
            "keep, so text beside it would get other ids. Put the model's tokenizer.json there.",
        )
    prefix = model.normalizer_spec.add_dummy_prefix and options.get("add_prefix_space") is not False
    # Without the setting, transformers' Llama class is not "legacy", and its general class is.
    told = options.get("legacy")
    legacy = implied != "LlamaTokenizer" if told is None else bool(told)
    is_t5 = declared.tokenizer_class == "T5Tokenizer"
    ends = options.get("add_eos_token", is_t5)
    # Models were trained with their BOS, which transformers 4 added unless told not to.
    starts = options.get("add_bos_token")
    if starts is None:
        starts = not is_t5 and (own_roles["bos"] >= 0 or "bos" in declared.roles)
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
        add_bos=bool(starts) and "bos" in table.special,
        add_eos=bool(ends) and "eos" in table.special,
        add_space_prefix=prefix,
        chat_templates=declared.chat_templates,
        named_tokens=table.named,
        space_after_special=prefix and legacy,
        sampling=declared.sampling,
    )


def _sentinels(declared: Declarations, pieces: list[str], rows: int) -> dict[int, Added]:
    """T5's class appends its <extra_id_N> to the model's pieces, counting down."""
    count = declared.options.get("extra_ids", 100)
    listed = {*pieces, *(token.content for token in declared.added.values())}
    if declared.tokenizer_class != "T5Tokenizer" or "<extra_id_0>" in listed:
        return {}
    last = len(pieces) + count - 1
    return {
        number: Added(f"<extra_id_{last - number}>", special=True, normalized=False)
        for number in range(len(pieces), min(last + 1, rows))
    }


def from_fairseq(path: Path, declared: Declarations) -> dict[str, Any]:
    """XLM-RoBERTa's model as a tokenizer.json. Its ids are not SentencePiece's own."""
    if declared.tokenizer_class != "XLMRobertaTokenizer":
        raise WeightmillError(
            f"{path} is numbered by its tokenizer's class, and only XLMRobertaTokenizer's way is "
            "known. Put the model's tokenizer.json beside it."
        )
    model = parse_model(read_limited(path), path)
    names = {**declared.assumed_roles, **declared.roles}
    pieces = [
        *([names[role], 0.0] for role in ("bos", "pad", "eos", "unk")),
        *([piece.piece, piece.score] for piece in model.pieces[3:]),
        [names["mask"], 0.0],
    ]
    table = b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    spaces = {"type": "Metaspace", "replacement": SPACE}
    spaces["prepend_scheme"] = "always" if declared.options.get("add_prefix_space", 1) else "never"
    ids = {piece: number for number, (piece, _) in enumerate(pieces)}
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "pre_tokenizer": joined("pre_tokenizer", [{"type": "WhitespaceSplit"}, spaces]),
        "post_processor": cls_and_sep("Roberta", ids, declared),
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 3, "vocab": pieces},
    }


def _without_paths(model: Any) -> bytes:
    """The trainer records where it read and wrote, which bears on no id."""
    model.trainer_spec.ClearField("input")
    model.trainer_spec.ClearField("model_prefix")
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString(deterministic=True))
