"""XLM-RoBERTa: RoBERTa with a multilingual Unigram vocabulary."""

from weightmill.models import bert, roberta

FAMILY = roberta.FAMILY.but("XLM-RoBERTa", defaults={"vocab_size": 30522}, gguf=bert.GRAPH)
