"""An adapter that brings a head for another task, such as a reranker's on a language model."""

import re
from collections.abc import Mapping
from typing import Any

from weightmill.sources.lora.config import LoraConfig
from weightmill.sources.lora.names import bare
from weightmill.sources.lora.tensors import AdapterTensors
from weightmill.tensors.recipes.tensor import Tensor

_TASK_HEADS = ("score.", "classifier.", "pre_classifier.", "classification_head.", "qa_outputs.")
_INNER = re.compile(r"\.dense\.|^pre_classifier\.")  # the first layer of a head that has two
# The heads that predict tokens, of decoders and of masked language models.
_TOKEN_HEAD = re.compile(r"(lm_head|cls)\..*|decoder\.(weight|bias)")


def task_head(lora: LoraConfig, parts: AdapterTensors) -> dict[str, Tensor]:
    return {n: t for n, t in parts.saved.items() if lora.task and n.startswith(_TASK_HEADS)}


def with_task_head(tensors: Mapping[str, Tensor], head: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's body under the adapter's head."""
    body = {name: held for name, held in tensors.items() if not _TOKEN_HEAD.fullmatch(bare(name))}
    return body | dict(head)


def task_config(
    config: Mapping[str, Any], lora: LoraConfig, head: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The fields of config.json that the head changes."""
    fields: dict[str, Any] = {}
    match config.get("architectures"):
        case [str(name), *_]:
            stem = re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", name)
            fields["architectures"] = [f"{stem}For{lora.task}"]
    outputs = [t.shape[0] for name, t in head.items() if t.shape and not _INNER.search(name)]
    labels = config.get("id2label")
    declared = len(labels) if isinstance(labels, Mapping) else config.get("num_labels", 2)
    if outputs and (count := outputs[0]) != declared:
        fields["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        fields["label2id"] = {f"LABEL_{number}": number for number in range(count)}
        fields |= {"num_labels": count} if "num_labels" in config else {}
    return fields
