"""RoBERTa: BERT whose positions count from after the padding token's id."""

from dataclasses import replace

from weightmill.models import bert
from weightmill.models.reading.fields import Fields

DEFAULTS = {**bert.DEFAULTS, "vocab_size": 50265, "pad_token_id": 1}


def read_config(fields: Fields) -> bert.Config:
    config, first = bert.read_config(fields), fields.size("pad_token_id", least=0) + 1
    fields.require(first < config.positions, "max_position_embeddings must exceed pad_token_id + 1")
    return replace(config, first_position=first, head=("classifier.dense", "classifier.out_proj"))


FAMILY = replace(
    bert.FAMILY, title="RoBERTa", read_config=read_config, defaults=DEFAULTS, prefix="roberta."
)
