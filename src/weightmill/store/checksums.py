"""The files that `sha256sum -c` reads."""

SUMS = "SHA256SUMS"


def checksum_line(sha256: str, name: str) -> bytes:
    """As sha256sum writes it, which marks a line whose name is escaped."""
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    mark = "" if escaped == name else "\\"
    return f"{mark}{sha256}  {escaped}\n".encode(errors="surrogateescape")
