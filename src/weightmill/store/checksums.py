"""The files that `sha256sum -c` reads."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

SUMS = "SHA256SUMS"
ESCAPES = {"\\\\": "\\", "\\n": "\n", "\\r": "\r"}


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum_line(sha256: str, name: str) -> bytes:
    """As sha256sum writes it, which marks a line whose name is escaped."""
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    mark = "" if escaped == name else "\\"
    return f"{mark}{sha256}  {escaped}\n".encode(errors="surrogateescape")


def pack_checksums(files: Mapping[str, str]) -> bytes:
    return b"".join(checksum_line(files[name], name) for name in sorted(files))


def parse_checksums(data: bytes) -> dict[str, str]:
    """The SHA-256 of each name. A line of another form is left out."""
    text = data.decode(errors="surrogateescape")
    return {
        re.sub(r"\\[\\nr]", lambda found: ESCAPES[found[0]], name) if mark else name: sha256
        for mark, sha256, name in re.findall(r"^(\\?)([0-9a-f]{64})  (.+)$", text, re.MULTILINE)
    }
