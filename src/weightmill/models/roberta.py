"""RoBERTa: BERT whose positions count from after the padding token's id."""

from weightmill.models import bert
from weightmill.models.reading.config import Config


def max_seq_len(c: Config) -> int:
    length = int(c.max_position_embeddings - c.first_position)
    c.fields.require(length > 0, "max_position_embeddings must exceed pad_token_id + 1")
    return length


FAMILY = bert.FAMILY.but(
    "RoBERTa",
    defaults={"vocab_size": 50265, "pad_token_id": 1},
    config={
        "first_position": lambda c: c.fields.size("pad_token_id", least=0) + 1,
        "max_seq_len": max_seq_len,
        "pooler": "classifier.dense",
        "classifier": "classifier.out_proj",
    },
    prefix="roberta.",
    gguf=bert.GRAPH,
)
