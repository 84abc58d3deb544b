"""A checkpoint's tokenizer, in whichever form it was saved."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError, warn
from weightmill.models.reading.conventions import implied_tokenizer
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.tokenizers.declarations import (
    CLASS_ROLES,
    Declarations,
    read_declarations,
    well_formed,
)
from weightmill.sources.tokenizers.definition import from_definition
from weightmill.sources.tokenizers.merges import read_with_lazy_merges
from weightmill.sources.tokenizers.pieces import from_fairseq, from_sentencepiece, piece_scores
from weightmill.sources.tokenizers.plain_files import from_vocab_and_merges, from_vocab_txt
from weightmill.sources.tokenizers.ranks import from_tekken, from_tiktoken
from weightmill.sources.tokenizers.version_2 import as_version_1, roles_in
from weightmill.sources.tokenizers.vocabulary import Vocabulary

# Twice the vocabulary of Gemma. A job reads that many within its bound on memory.
MOST_ROWS = 1 << 19
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_MISTRAL_PIECES = re.compile(r"tokenizer\.model\.v\d+(m\d+)?")
_FAIRSEQ_FILE = "sentencepiece.bpe.model"


def read_vocabulary(checkpoint: Checkpoint, rows: int | None) -> Vocabulary:
    """The tokenizer, padded to the `rows` of the embedding. tokenizer.json wins over the others.

    Without `rows`, those of the config are taken.
    """
    files = checkpoint.companions
    rows = _checked(_declared_rows(checkpoint) if rows is None else rows)
    if "tokenizer.json" in files:
        return _read_definition(checkpoint, rows)
    if "tekken.json" in files:
        path, declared = files["tekken.json"], _as_mistral(read_declarations(checkpoint))
        with well_formed(path):
            return from_definition(from_tekken(path, rows), declared, rows, path.name)
    if vocabulary := read_sentencepiece(checkpoint, rows):
        return vocabulary
    declared = read_declarations(checkpoint)
    if tiktoken := files.get("tiktoken.model"):
        with well_formed(tiktoken):
            document = from_tiktoken(files, declared, rows)
            return from_definition(document, declared, rows, tiktoken.name)
    if "vocab.json" in files and "merges.txt" in files:
        with well_formed(f"{files['vocab.json']} with merges.txt"):
            document = from_vocab_and_merges(files["vocab.json"], files["merges.txt"], declared)
            return from_definition(document, declared, rows, "vocab.json")
    if "vocab.txt" in files:
        declared = replace(declared, assumed_roles=CLASS_ROLES["BertTokenizer"])
    for name, read in (("vocab.txt", from_vocab_txt), (_FAIRSEQ_FILE, from_fairseq)):
        if name in files:
            with well_formed(files[name]):
                return from_definition(read(files[name], declared), declared, rows, name)
    raise WeightmillError(
        f"{checkpoint.label} has no tokenizer. Copy tokenizer.json, or tokenizer.model, or "
        "vocab.json with merges.txt, from the base model to the folder of the weights."
    )


def read_sentencepiece(checkpoint: Checkpoint, rows: int) -> Vocabulary | None:
    """The tokenizer as its SentencePiece model has it, whatever tokenizer.json says."""
    path = _sentencepiece_file(checkpoint)
    if path is None:
        return None
    declared = read_declarations(checkpoint)
    if _MISTRAL_PIECES.fullmatch(path.name):
        declared = _as_mistral(declared)
    with well_formed(path):
        return from_sentencepiece(
            path, declared, _checked(rows), implied_tokenizer(checkpoint.config)
        )


def _read_definition(checkpoint: Checkpoint, rows: int) -> Vocabulary:
    path, declared = checkpoint.companions["tokenizer.json"], read_declarations(checkpoint)
    with well_formed(path):
        document = as_version_1(read_with_lazy_merges(path))
        roles = {**declared.assumed_roles, **roles_in(document)}
        starts = {"add_bos_token": _starts_with_bos(document, declared, roles)}
        declared = replace(declared, options=starts, assumed_roles=roles)
        vocabulary = from_definition(document, declared, rows, path.name)
    del document
    pieces = _sentencepiece_file(checkpoint)
    if vocabulary.kind != "piece_bpe" or pieces is None:
        return vocabulary
    return _with_own_scores(vocabulary, piece_scores(pieces))


def _with_own_scores(vocabulary: Vocabulary, scores: dict[str, float]) -> Vocabulary:
    """The model's own scores, which tokenizer.json lost, unless they would merge otherwise.

    transformers 5 ranks merges by id. Llama's model scores runs of spaces last, whatever their ids.
    """
    made = dict.fromkeys(map("".join, vocabulary.merges))
    if not made.keys() <= scores.keys() or any(scores[a] < scores[b] for a, b in pairwise(made)):
        return vocabulary
    return replace(vocabulary, scores=tuple(scores.get(token, 0.0) for token in vocabulary.tokens))


def _starts_with_bos(
    document: Mapping[str, Any], declared: Declarations, assumed: Mapping[str, str]
) -> bool:
    """Whether the model was trained with a BOS that the post-processor may not add.

    transformers 4 obeyed add_bos_token, and transformers 5 does not. Gemma's tokenizer starts every
    text with <bos>, but may leave that to its chat template.
    """
    bos = {**assumed, **declared.roles}.get("bos")
    if bos == "<bos>" and document["model"].get("byte_fallback"):
        return True
    return bos is not None and declared.options.get("add_bos_token") is True


def _as_mistral(declared: Declarations) -> Declarations:
    """Mistral's own library starts every text with BOS, and has its chat format in its code."""
    if not declared.chat_templates:
        warn(
            "Mistral's own tokenizer files hold no chat template. For a chat model, put its "
            "chat_template.jinja beside them."
        )
    return replace(
        declared,
        options={"add_bos_token": True, "legacy": True, **declared.options},
        assumed_roles={**CLASS_ROLES["LlamaTokenizer"], "pad": "<pad>"},
    )


def _sentencepiece_file(checkpoint: Checkpoint) -> Path | None:
    files = checkpoint.companions
    names = (*_SENTENCEPIECE_FILES, *sorted(filter(_MISTRAL_PIECES.fullmatch, files), reverse=True))
    return next((files[name] for name in names if name in files), None)


def _declared_rows(checkpoint: Checkpoint) -> int:
    rows = text_config(checkpoint.config).get("vocab_size")
    return rows if type(rows) is int else MOST_ROWS


def _checked(rows: int) -> int:
    if not 0 < rows <= MOST_ROWS:
        raise WeightmillError(
            f"The embedding has {rows:,} rows, and the limit of a vocabulary is 1 to {MOST_ROWS:,}."
        )
    return rows
