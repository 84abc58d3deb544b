"""GGUF models and importance matrices that the gguf package writes, and llama-quantize on them."""

import math
import re
import struct
import subprocess

import gguf
import numpy as np
from support import require

TYPES = gguf.GGMLQuantizationType


def dense(width=256, inner=256, kv=64):
    return {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv, width),
        "attn_v": (kv, width),
        "attn_output": (width, width),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }


def sparse(experts, width=256, inner=256):
    layer = {name: shape for name, shape in dense(width).items() if not name.startswith("ffn")}
    return layer | {
        "ffn_gate_inp": (experts, width),
        "ffn_gate_exps": (experts, inner, width),
        "ffn_up_exps": (experts, inner, width),
        "ffn_down_exps": (experts, width, inner),
    }


def shapes_of(layers, width=256, tied=False, prefix="blk"):
    """The tensors of a model, from those of each layer."""
    shapes = {"token_embd.weight": (8, width)}
    for number, layer in enumerate(layers):
        shapes |= {f"{prefix}.{number}.{name}.weight": shape for name, shape in layer.items()}
    shapes["output_norm.weight"] = (width,)
    return shapes if tied else shapes | {"output.weight": (8, width)}


def low(shapes, rows=3):
    """With few rows in each matrix but the keys', whose number the fields give."""
    matrices = {
        name: shape for name, shape in shapes.items() if shape[1:] and "attn_k." not in name
    }
    return shapes | {n: (*s[:-2], min(rows, s[-2]), s[-1]) for n, s in matrices.items()}


def write_model(path, shapes, architecture="llama", kind="f16", extra=None, **fields):
    """Random values. `kind` is the matrices' type, or a function that gives it by name."""
    writer = gguf.GGUFWriter(path, architecture)
    layers = {name.split(".")[-3] for name in shapes if "blk." in name and name.count(".") < 5}
    defaults = {
        "block_count": sum(map(str.isdigit, layers)),
        "context_length": 512,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention__head_count": 4,
        "attention__head_count_kv": 1,
        "attention__layer_norm_rms_epsilon": 1e-5,
        "attention__layer_norm_epsilon": 1e-5,
        "expert_used_count": 2 if fields.get("expert_count") else 0,
    }
    for key, value in (defaults | fields).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key.replace('__', '.')}", value)
    if extra:
        extra(writer)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        encoding = (kind(name) if callable(kind) else kind) if len(shape) > 1 else "f32"
        stored = TYPES[encoding.upper()]
        values = random.standard_t(4, shape).astype(np.float32) / 20
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def entries_for(shapes, seed=1):
    """Sums and counts for the layers' matrices. No token reached the second expert."""
    random, entries = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        if "blk." in name and len(shape) > 1:
            stacked = math.prod(shape[:-2])
            sums = random.lognormal(3, 2, (stacked, shape[-1])).astype(np.float32)
            counts = random.integers(1, 999, (stacked, 1)).astype(np.float32)
            if name.endswith("_exps.weight"):
                counts[1] = 0
            else:  # llama-imatrix has one count for a stack that is not one of experts
                sums, counts = sums.reshape(1, -1), counts[:1]
            entries[name] = sums, counts
    return entries


def write_matrix(path, entries, dataset="calibration.txt"):
    writer = gguf.GGUFWriter(path, "none")
    writer.add_array("imatrix.datasets", [dataset])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    return _finish(writer, path)


def write_dat(path, entries, dataset=b"calibration.txt"):
    data = struct.pack("<i", len(entries))
    for calls, (name, (sums, _)) in enumerate(entries.items()):
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, sums.size)
        data += sums.tobytes()
    path.write_bytes(data + (struct.pack("<ii", 3, len(dataset)) + dataset if dataset else b""))
    return path


def llama_quantize(source, dtype, *options):
    """Its result. It runs in the source's folder, so a matrix there needs no path."""
    output = source.with_name("theirs.gguf")
    _run(source, *options, source, output, "q8_0" if dtype == "q8" else dtype, "1")
    return output


def dry_run(source, dtype, *options, program="llama-quantize"):
    """The encoding that it would give each tensor."""
    log = _run(source, "--dry-run", *options, source, dtype, program=program)
    rows = re.findall(
        r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+), size .*?(?:\((\w+)\))?$", log, re.M
    )
    return {name: (new or old).lower() for name, old, new in rows}


def _run(source, *arguments, program="llama-quantize"):
    line = [require(program), "--allow-requantize", *map(str, arguments)]
    done = subprocess.run(line, cwd=source.parent, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stderr
