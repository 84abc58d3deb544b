"""A .pap taken apart and put together as docs/formats/pap.md says, with none of our code."""

import io
import json
import struct
from dataclasses import dataclass

import numpy as np
from support import ROOT

STORED = ROOT / "tests" / "pap" / "stored"
HEADER = struct.Struct("<4s13IB3xf")
FIELDS = (
    "magic version dtype vocab_size n_layer d_model n_head d_ff moe_n_experts moe_top_k d_expert "
    "max_seq_len num_merges n_special tie_weights rmsnorm_eps"
)


@dataclass
class Record:
    rows: int
    cols: int
    dtype: int
    data: bytes

    def values(self):
        if self.dtype < 2:
            flat = np.frombuffer(self.data, ("<f4", "<f2")[self.dtype]).astype(np.float32)
        else:
            blocks = [self.data[at : at + 34] for at in range(0, len(self.data), 34)]
            steps = [np.frombuffer(b, "<f2", 1).astype(np.float32) / 127 for b in blocks]
            codes = [np.frombuffer(block, np.int8, offset=2) for block in blocks]
            flat = np.concatenate([step * code for step, code in zip(steps, codes, strict=True)])
        return flat.reshape(self.rows, self.cols)


@dataclass
class Pap:
    header: dict
    mask: bytes
    tokens: list
    merges: list
    metadata: dict | bytes | None
    tokenizer: bytes | None
    tensors: dict


def take_apart(data):
    file = io.BytesIO(data)

    def numbers(form):
        return struct.unpack(form, file.read(struct.calcsize(form)))

    def counted():
        return file.read(*numbers("<I"))

    header = dict(zip(FIELDS.split(), numbers(HEADER.format), strict=True))
    mask = file.read(header["n_layer"])
    end = numbers("<I")[0] + file.tell()
    tokens = [counted() for _ in range(header["vocab_size"])]
    merges = [numbers("<2I") for _ in range(header["num_merges"])]
    assert file.tell() == end
    second = header["version"] == 2
    metadata, tokenizer = (json.loads(counted()), counted()) if second else (None, None)
    tensors = {}
    for _ in range(*numbers("<I")):
        name, (rows, cols) = counted().decode(), numbers("<2I")
        dtype, offset = numbers("<IQ") if second else (header["dtype"], None)
        count = rows * cols
        size = (4 * count, 2 * count, count + 2 * -(-count // 32))[dtype]
        values = data[offset : offset + size] if second else file.read(size)
        tensors[name] = Record(rows, cols, dtype, values)
    return Pap(header, mask, tokens, merges, metadata, tokenizer, tensors)


def put_together(pap):
    def counted(data):
        return struct.pack("<I", len(data)) + data

    merges = b"".join(struct.pack("<2I", *pair) for pair in pap.merges)
    out = HEADER.pack(*pap.header.values()) + pap.mask
    out += counted(b"".join(map(counted, pap.tokens)) + merges)
    second, metadata = pap.metadata is not None, pap.metadata
    if isinstance(metadata, dict):
        options = {"sort_keys": True, "separators": (",", ":"), "ensure_ascii": False}
        metadata = json.dumps(metadata, **options).encode()
    if second:
        out += counted(metadata) + counted(pap.tokenizer)
    out += struct.pack("<I", len(pap.tensors))
    start, data = len(out) + sum(24 + len(name) for name in pap.tensors), b""
    for name, tensor in sorted(pap.tensors.items()):
        out += counted(name.encode()) + struct.pack("<2I", tensor.rows, tensor.cols)
        if second:
            data += bytes(-(start + len(data)) % 64)
            out += struct.pack("<IQ", tensor.dtype, start + len(data))
            data += tensor.data
        else:
            out += tensor.data
    return out + data


def edited(path, folder, edit):
    """A copy of the file in `folder`, after `edit` has changed its parts."""
    pap = take_apart(path.read_bytes())
    edit(pap)
    copy = folder / "edited.pap"
    copy.write_bytes(put_together(pap))
    return copy
