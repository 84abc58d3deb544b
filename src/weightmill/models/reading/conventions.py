"""What transformers assumes of a model_type, for the readers that work before a table is loaded."""

import re
from collections.abc import Mapping
from typing import Any

WHISPER = "whisper"
# The attribute under which a class with a head holds its base model.
BASE_MODELS = ("model", "transformer", "backbone", "gpt_neox", "bert", "nomic_bert", "roberta")
# The first pattern that matches holds.
_TOKENIZER_CLASSES = {
    "bert|nomic_bert": "BertTokenizer",
    "gemma.*": "GemmaTokenizer",
    "gpt2|phi|starcoder2": "GPT2Tokenizer",
    "gpt_neox|olmoe": "GPTNeoXTokenizer",
    "llama": "LlamaTokenizer",
    "qwen(3_5|4).*": "Qwen3_5Tokenizer",
    "qwen[23].*": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def implied_tokenizer(config: Mapping[str, Any]) -> str:
    """The class that `AutoTokenizer` takes when the tokenizer's own files name none."""
    kind = str(config.get("model_type"))
    return next((name for key, name in _TOKENIZER_CLASSES.items() if re.fullmatch(key, kind)), "")
