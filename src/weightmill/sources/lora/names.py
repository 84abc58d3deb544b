"""Which tensor of the base an adapter means.

An adapter names modules as the class that was trained had them. That depends on the class, and on
the release of transformers, which renames some tensors as it loads a checkpoint.
"""

import re
from collections.abc import Iterable

from weightmill.models.reading.conventions import BASE_MODELS

EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "shared", "decoder.embed_tokens")
ENCODER_EMBEDDINGS = ("embeddings.word_embeddings", "embeddings.tok_embeddings")

_WRAPPERS = re.compile(
    r"^(0\.(?=(auto_)?model\.))?"  # the first module of a sentence-transformers model
    rf"(((auto|language|text)_model|{'|'.join(BASE_MODELS)})\.)+"
)
_RENAMED = (
    (".block_sparse_moe.", ".mlp."),
    ("blocks.", "layers."),
    (".router.layer.", ".router."),
    (".router.linear.", ".router."),
    (".vision_model.", "."),
    ("embed_out.", "lm_head."),
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
)


def bare(name: str) -> str:
    """One spelling for all that a tensor goes by."""
    name = _WRAPPERS.sub("", name)
    for old, new in _RENAMED:
        name = name.replace(old, new)
    return name


class BaseNames:
    """Finds the base's name for a tensor that the adapter names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[str, list[str]] = {}
        for name in names:
            self._names.setdefault(bare(name), []).append(name)

    def find(self, name: str) -> str | None:
        """Of several with the same bare name, the one that is spelled most like this."""
        steps = set(name.split("."))
        held = self._names.get(bare(name), ())
        return min(held, key=lambda each: len(steps ^ set(each.split("."))), default=None)
