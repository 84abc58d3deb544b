"""Bytes as text: UTF-8, with or without a byte order mark."""

from pathlib import Path

from weightmill.errors import WeightmillError


def decoded(content: bytes, label: object) -> str:
    """`label` names the file in a refusal."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise WeightmillError(
            f"{label}, line {line}: This is not UTF-8 text. Save the file as UTF-8."
        ) from None


def read_text(path: Path, limit: int, kind: str) -> str:
    """Refuses a file of over `limit` bytes, as "the limit of `kind`"."""
    with open(path, "rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise WeightmillError(f"{path} is over {limit:,} bytes, the limit of {kind}.")
    return decoded(content, path)
