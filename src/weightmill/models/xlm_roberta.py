"""XLM-RoBERTa: RoBERTa with a multilingual Unigram vocabulary."""

from dataclasses import replace

from weightmill.models import roberta

DEFAULTS = {**roberta.DEFAULTS, "vocab_size": 30522}
FAMILY = replace(roberta.FAMILY, title="XLM-RoBERTa", defaults=DEFAULTS)
