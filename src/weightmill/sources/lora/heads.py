"""An adapter that brings a head for another task, such as a reranker's on a language model."""

import re
from collections.abc import Mapping
from typing import Any

from weightmill.sources.lora.config import LoraConfig
from weightmill.sources.lora.names import bare
from weightmill.sources.lora.tensors import AdapterTensors
from weightmill.tensors.recipes.tensor import Tensor

_TASK_HEADS = ("score.", "classifier.", "pre_classifier.", "classification_head.", "qa_outputs.")
# The heads that predict tokens, of decoders and of masked language models.
_TOKEN_HEAD = re.compile(r"(lm_head|cls)\..*|decoder\.(weight|bias)")


def task_head(lora: LoraConfig, parts: AdapterTensors) -> dict[str, Tensor]:
    return {n: t for n, t in parts.saved.items() if lora.task and n.startswith(_TASK_HEADS)}


def with_task_head(tensors: Mapping[str, Tensor], head: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's body under the adapter's head."""
    replaced = tuple({name.partition(".")[0] + "." for name in head})
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (name.startswith(replaced) or _TOKEN_HEAD.fullmatch(bare(name)))
    } | dict(head)


def task_config(
    config: Mapping[str, Any], lora: LoraConfig, head: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The fields of config.json that the head changes."""
    fields: dict[str, Any] = {}
    match config.get("architectures"):
        case [str(name), *_]:
            stem = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", name)
            fields["architectures"] = [f"{stem}For{lora.task}"]
    # Where the head has two layers, the first is as wide as the model.
    count = min(tensor.shape[0] for tensor in head.values() if tensor.shape)
    labels = config.get("id2label")
    if not isinstance(labels, Mapping) or len(labels) != count:
        fields["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        fields["label2id"] = {f"LABEL_{number}": number for number in range(count)}
        fields |= {"num_labels": count} if "num_labels" in config else {}
    return fields
