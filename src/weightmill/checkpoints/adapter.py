"""PEFT adapters."""

from pathlib import Path

from weightmill.checkpoints.names import ADAPTER_CONFIG


def is_adapter(source: str, *, revision: str, pins: Path) -> bool:
    return (Path(source) / ADAPTER_CONFIG).exists()
