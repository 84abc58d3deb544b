"""Tells what a path is, and reads any output."""

from pathlib import Path
from typing import Literal

from weightmill.errors import WeightmillError
from weightmill.formats.contents import Contents
from weightmill.sources.checkpoints.files import reading
from weightmill.sources.checkpoints.names import INDEX_SUFFIX, SPLIT_META

Output = Literal["pap", "gguf", "whisper", "ncnn", "experts"]
Kind = Output | Literal["checkpoint"]

MAGIC: dict[bytes, Kind] = {
    b"PAP1": "pap",
    b"GGUF": "gguf",
    b"lmgg": "whisper",
    b"7767517\n": "ncnn",
}
# The ncnn weights and tokenizer have no header to know them by.
HEADERLESS = (".ncnn.bin", "_tokenizer.bin")
PICKLES = (b"PK\x03\x04", b"\x80\x02")


def detect(path: Path) -> Kind:
    """By content, wherever the format has any to go by."""
    if path.is_dir():
        if (path / "quality.tsv").exists() and (files := sorted(path.glob("*.gguf"))):
            names = ", ".join(file.name for file in files[:12])
            raise WeightmillError(f"{path} is a release. Name one of its files: {names}.")
        return "experts" if (path / SPLIT_META).exists() else "checkpoint"
    with reading(path) as (file, _):
        start = file.read(16)
    for magic, kind in MAGIC.items():
        if start.startswith(magic):
            return kind
    if path.name.endswith(HEADERLESS):
        return "ncnn"
    # By name too, so that a damaged shard gets the reader's account of what is wrong with it.
    named = path.name.endswith((".safetensors", INDEX_SUFFIX))
    if named or start[8:9] == b"{" or start.startswith(PICKLES):
        return "checkpoint"
    raise WeightmillError(
        f"{path} is none of the formats that weightmill reads: a checkpoint (safetensors or "
        "torch), .pap, GGUF, a whisper.cpp model, an ncnn file or a folder of experts."
    )


def read_output(path: Path, kind: Output) -> Contents:
    if kind == "pap":
        from weightmill.formats.pap.read import read as read_pap

        return read_pap(path)
    if kind == "gguf":
        from weightmill.formats.gguf.read import read as read_gguf

        return read_gguf(path)
    if kind == "whisper":
        from weightmill.formats.whisper.read import read as read_whisper

        return read_whisper(path)
    if kind == "ncnn":
        from weightmill.formats.ncnn.read import read as read_ncnn

        return read_ncnn(path)
    from weightmill.formats.experts.read import read as read_experts

    return read_experts(path)
