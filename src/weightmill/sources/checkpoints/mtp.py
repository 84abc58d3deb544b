"""Finds the multi-token-prediction layers of a checkpoint."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from weightmill.errors import warn

COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
# Most families give these layers names of their own.
_NAMED = (
    *("mtp.", "model.mtp.", "model.mtp_layers.", "model.mtp_block."),
    *("model.mtp_emb_norm.", "model.mtp_hidden_norm.", "model.mtp_linear_proj."),
)
# DeepSeek-V3 and GLM-4.5 go on numbering after the last ordinary layer.
_NUMBERED = re.compile(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.(\d{1,9})\.")
_TELLTALE = re.compile(r"mtp|nextn|eh_proj|enorm|hnorm", re.IGNORECASE)
MOST_SUGGESTED = 6


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config, which a multimodal model nests."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def declared_mtp_layers(config: Mapping[str, Any]) -> int:
    counts = (holder.get(key) for holder in (config, text_config(config)) for key in COUNT_KEYS)
    return next((count for count in counts if isinstance(count, int) and count > 0), 0)


def mtp_prefixes(config: Mapping[str, Any], names: Iterable[str]) -> tuple[str, ...]:
    """The prefixes of those MTP layers that are present."""
    first, count = text_config(config).get("num_hidden_layers"), declared_mtp_layers(config)
    numbered = range(first, first + count) if isinstance(first, int) else range(0)
    found: set[str] = set()
    for name in names:
        if name.startswith(_NAMED):
            found.update(prefix for prefix in _NAMED if name.startswith(prefix))
        elif numbered and (match := _NUMBERED.match(name)) and int(match[1]) in numbered:
            found.add(match[0])
    return tuple(sorted(found))


def warn_of_absent_mtp(config: Mapping[str, Any], prefixes: Collection[str]) -> None:
    """`prefixes` are those present. A named one, such as `mtp.`, holds all the layers."""
    declared = declared_mtp_layers(config)
    if len(prefixes) < declared and not any(prefix in _NAMED for prefix in prefixes):
        warn(
            f"The source's config.json declares {declared} MTP layer(s), and the checkpoint holds "
            f"{len(prefixes) or 'none'}. Building without those that are absent."
        )


def likely_prefixes(names: Iterable[str]) -> list[str]:
    """Prefixes to suggest: those with the names of MTP parts, then the last layer, then others."""
    telling: Counter[str] = Counter()
    others: Counter[str] = Counter()
    layers: dict[str, int] = {}
    for name in names:
        layer = _NUMBERED.match(name)
        steps = name.split(".")
        prefix = layer[0] if layer else ".".join(steps[: 2 if steps[0] == "model" else 1]) + "."
        if _TELLTALE.search(name):
            telling[prefix] += 1
        if layer:
            layers[prefix] = int(layer[1])
        elif name.startswith(prefix):
            others[prefix] += 1
    last = sorted(layers, key=layers.__getitem__)[-1:]
    ranked = [*sorted(telling), *last, *sorted(others, key=lambda p: (-others[p], p))]
    return list(dict.fromkeys(ranked))[:MOST_SUGGESTED]
