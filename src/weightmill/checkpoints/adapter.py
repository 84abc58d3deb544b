"""PEFT adapters."""

import os
from pathlib import Path

from weightmill.checkpoints.hub import is_hub_id, resolve
from weightmill.checkpoints.names import ADAPTER_CONFIG, adapter_weights


def is_adapter(source: str, *, revision: str, pins: Path) -> bool:
    if is_hub_id(source):
        return adapter_weights(resolve(source, revision, pins).files) is not None
    return os.path.exists(Path(source) / ADAPTER_CONFIG)
