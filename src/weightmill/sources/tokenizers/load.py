"""A checkpoint's tokenizer, in whichever form it was saved."""

from dataclasses import replace
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.declarations import Declarations, read_declarations, well_formed
from weightmill.sources.tokenizers.definition import from_definition
from weightmill.sources.tokenizers.merges import read_with_lazy_merges
from weightmill.sources.tokenizers.pieces import from_sentencepiece, piece_scores
from weightmill.sources.tokenizers.version_2 import as_version_1
from weightmill.sources.tokenizers.vocab_merges import as_definition
from weightmill.sources.tokenizers.vocabulary import Vocabulary

MOST_ROWS = 1 << 22
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")


def read_vocabulary(checkpoint: Checkpoint, rows: int) -> Vocabulary:
    """The tokenizer, padded to the `rows` of the embedding. tokenizer.json wins over the others."""
    files = checkpoint.companions
    if "tokenizer.json" in files:
        return _read_definition(checkpoint, _checked(rows))
    if vocabulary := read_sentencepiece(checkpoint, rows):
        return vocabulary
    if "vocab.json" in files and "merges.txt" in files:
        declared = read_declarations(checkpoint)
        document = as_definition(files["vocab.json"], files["merges.txt"], declared)
        with well_formed(f"{files['vocab.json']} with merges.txt"):
            return from_definition(document, declared, _checked(rows), "vocab.json")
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
    family = str(checkpoint.config.get("model_type"))
    with well_formed(path):
        return from_sentencepiece(path, declared, _checked(rows), family)


def _read_definition(checkpoint: Checkpoint, rows: int) -> Vocabulary:
    path = checkpoint.companions["tokenizer.json"]
    declared = _without_framing(read_declarations(checkpoint))
    with well_formed(path):
        document = as_version_1(read_with_lazy_merges(path))
        vocabulary = from_definition(document, declared, rows, path.name)
    pieces = _sentencepiece_file(checkpoint)
    if vocabulary.kind != "piece_bpe" or pieces is None:
        return vocabulary
    # Runtimes that merge by score want the model's own, which tokenizer.json lost.
    scores = piece_scores(pieces)
    if not all(first + second in scores for first, second in vocabulary.merges):
        return vocabulary
    return replace(vocabulary, scores=tuple(scores.get(token, 0.0) for token in vocabulary.tokens))


def _without_framing(declared: Declarations) -> Declarations:
    """As in transformers 5, the post-processor of a tokenizer.json alone adds BOS and EOS."""
    return replace(
        declared, options={**declared.options, "add_bos_token": False, "add_eos_token": False}
    )


def _sentencepiece_file(checkpoint: Checkpoint) -> Path | None:
    files = checkpoint.companions
    return next((files[name] for name in _SENTENCEPIECE_FILES if name in files), None)


def _checked(rows: int) -> int:
    if not 0 < rows <= MOST_ROWS:
        raise WeightmillError(f"The embedding has {rows} rows, and the limit is 1 to {MOST_ROWS}.")
    return rows
