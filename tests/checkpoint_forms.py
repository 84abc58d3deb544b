"""Saving the same checkpoint in the many forms that people have it in."""

import json
import random
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from weightmill.sources.checkpoints.open import open_checkpoint


def opened(source, **options):
    """A local checkpoint."""
    return open_checkpoint(str(source), revision="main", pins=Path("unused"), **options)


def weights_of(folder):
    state = {}
    for path in sorted(folder.glob("*.safetensors")):
        state |= load_file(path)
    return state


def without_weights(clean, folder):
    """Copy the small files alone."""
    ignore = shutil.ignore_patterns("*.safetensors", "*.index.json")
    return shutil.copytree(clean, folder, ignore=ignore, copy_function=shutil.copyfile)


def with_weights(clean, folder, state):
    save_file(state, without_weights(clean, folder) / "model.safetensors")
    return folder


def save_shards(state, folder, shards, index="model.safetensors.index.json", save=save_file):
    """Deal the tensors out among the shards in a shuffled order."""
    names = sorted(state)
    random.Random(0).shuffle(names)
    weight_map = {name: shards[number % len(shards)] for number, name in enumerate(names)}
    for shard in shards:
        save({name: state[name] for name in names if weight_map[name] == shard}, folder / shard)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def edit_json(path, edit):
    document = json.loads(path.read_bytes())
    edit(document)
    path.write_text(json.dumps(document))


def edit_header(path, edit):
    """Rewrite a safetensors header, with no padding."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    text = json.dumps(header).encode()
    text += b" " * (len(text) % 2 == 0)  # an odd length misaligns every tensor
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def in_one_storage(state):
    """Views into one buffer a dtype, as a flattening optimizer leaves them."""
    views = {}
    for dtype in {tensor.dtype for tensor in state.values()}:
        group = {name: tensor for name, tensor in state.items() if tensor.dtype == dtype}
        flat = torch.cat([tensor.reshape(-1) for tensor in group.values()])
        pieces = flat.split([tensor.numel() for tensor in group.values()])
        views |= {n: piece.view(group[n].shape) for n, piece in zip(group, pieces, strict=True)}
    return views


def strided(state):
    """The same values, alternately column-major and spread over a wider storage."""
    views = {}
    for number, (name, tensor) in enumerate(sorted(state.items())):
        if number % 2 and tensor.ndim > 1:
            views[name] = tensor.mT.contiguous().mT
        else:
            views[name] = torch.stack([tensor, tensor], dim=-1)[..., 1]
    return views
