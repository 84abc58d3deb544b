"""model_tokenizer.bin, in llama2.c's format. It needs no model family, only a tokenizer."""

import re
import struct

from weightmill.errors import WrongTarget, warn
from weightmill.formats.inputs import Sources
from weightmill.layout import Export, Layout
from weightmill.losses import refuse
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.spelling import SPACE, token_bytes
from weightmill.sources.tokenizers.vocabulary import TokenType, Vocabulary

HOST_VOCAB_SIZE = 32_000
HOST_BOS = 1
HOST_FIRST_BYTE = 3
BOS, EOS = b"\n<s>\n", b"\n</s>\n"
# The reader merges only above this score, so text never turns into a token that has it.
NEVER_MERGED = -1e10
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|shared|word_embeddings|tok_embeddings)\.weight")


def describe(sources: Sources, settings: Settings) -> Layout:
    checkpoint = sources.source
    if checkpoint.pap is not None:
        return layout(sources.decoder().vocabulary)
    return layout(read_vocabulary(checkpoint, embedding_rows(checkpoint)))


def embedding_rows(checkpoint: Checkpoint) -> int:
    # The config comes first, because an adapter that resizes the embedding shows only there.
    if type(declared := checkpoint.config.get("vocab_size")) is int:
        return declared
    found = {
        tensor.shape[0]
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2 and _EMBEDDING.fullmatch(name)
    }
    if len(found) != 1:
        raise WrongTarget(
            f"{checkpoint.label} does not show how many rows its embedding has. If it is a "
            "language model, set vocab_size in its config.json."
        )
    return found.pop()


def layout(vocabulary: Vocabulary) -> Layout:
    if vocabulary.kind == "wordpiece":
        raise WrongTarget("model_tokenizer.bin cannot hold a WordPiece tokenizer.")
    _check_readers(vocabulary)
    records = _byte_level(vocabulary) if vocabulary.kind == "byte_bpe" else _pieces(vocabulary)
    longest = max(len(text) for _, text in records)
    body = b"".join(struct.pack("<fI", score, len(text)) + text for score, text in records)
    return [Export("export_tokenizer", struct.pack("<I", longest) + body)]


def _byte_level(vocabulary: Vocabulary) -> list[tuple[float, bytes]]:
    rows = zip(vocabulary.scores, vocabulary.types, token_bytes(vocabulary), strict=True)
    return [
        (NEVER_MERGED if kind == TokenType.CONTROL else score, text) for score, kind, text in rows
    ]


def _pieces(vocabulary: Vocabulary) -> list[tuple[float, bytes]]:
    texts = [token.replace(SPACE, " ").encode() for token in vocabulary.tokens]
    for number, text in delimiters(vocabulary).items():
        texts[number] = text
    return list(zip(vocabulary.scores, texts, strict=True))


def delimiters(vocabulary: Vocabulary) -> dict[int, bytes]:
    """The ids that the file spells as BOS and EOS, whatever the tokenizer calls them."""
    if vocabulary.kind == "byte_bpe":
        return {}
    found = {}
    for role, text in (("eos", EOS), ("bos", BOS)):
        # A chat model names another token as its EOS, and still has SentencePiece's own.
        if (usual := text.strip().decode()) in vocabulary.tokens:
            found[vocabulary.tokens.index(usual)] = text
        elif role in vocabulary.special:
            found[vocabulary.special[role]] = text
    return found


def warn_of_size(rows: int) -> None:
    if rows != HOST_VOCAB_SIZE:
        warn(
            f"The vocabulary has {rows:,} tokens, and the ncnn runtime's own command line aborts "
            f"unless it has {HOST_VOCAB_SIZE:,}. Change vocab_size in its inference.cpp, or use "
            '"weightmill run".'
        )


def _check_readers(vocabulary: Vocabulary) -> None:
    fallbacks = tuple(f"<0x{byte:02X}>" for byte in range(256))
    holds = {
        f"starts a prompt with BOS {HOST_BOS}": (
            vocabulary.add_bos and vocabulary.special["bos"] == HOST_BOS
        ),
        "expects the byte tokens at ids 3 to 258": (
            vocabulary.tokens[HOST_FIRST_BYTE : HOST_FIRST_BYTE + 256] == fallbacks
        ),
        "does no pre-splitting": vocabulary.kind != "byte_bpe",
        "merges pairs, as a Unigram model does not": vocabulary.kind != "unigram",
    }
    warn_of_size(len(vocabulary.tokens))
    if broken := ", and ".join(habit for habit, is_met in holds.items() if not is_met):
        said = f"Unlike this tokenizer, the ncnn runtime's own command line {broken}."
        # With another size it aborts, so it cannot give a wrong result until it is edited.
        if len(vocabulary.tokens) == HOST_VOCAB_SIZE:
            refuse("runtime_limits", said)
        else:
            warn(said)
