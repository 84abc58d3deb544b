"""What a release's model is for, as its GGUF fields say."""

from collections.abc import Mapping
from typing import Any

from gguf import Keys, PoolingType

from weightmill.formats.gguf.model import GgufModel
from weightmill.release.facts import Task


def plain_fields(model: GgufModel) -> dict[str, Any]:
    return {key: field.value for key, field in {**model.fields, **model.tokenizer}.items()}


def task_of(fields: Mapping[str, Any], architecture: str) -> tuple[Task, str | None]:
    """What the model is for, and why it cannot be measured if it cannot."""
    keys = (Keys.LLM.POOLING_TYPE, Keys.Attention.CAUSAL, Keys.LLM.DECODER_START_TOKEN_ID)
    pooling, is_causal, start = (fields.get(key.format(arch=architecture)) for key in keys)
    if pooling:
        return "rerank" if pooling == PoolingType.RANK.value else "embed", None
    if start is not None:
        return "translate", "llama.cpp's tools cannot score an encoder-decoder"
    if is_causal is False:
        return "embed", "the model neither predicts the next token nor names a pooling"
    return "generate", None
