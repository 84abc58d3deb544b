"""Checkpoints on the Hugging Face hub."""

import re

_HUB_ID = re.compile(r"(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_SUFFIXES = (".pap", ".safetensors", ".json", ".git")


def is_hub_id(text: str) -> bool:
    """Whether the text has the form of a hub id. A path that exists takes precedence."""
    if "--" in text or ".." in text or text.endswith(_FILE_SUFFIXES):
        return False
    return _HUB_ID.fullmatch(text) is not None
