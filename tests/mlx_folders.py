"""Folders that mlx-lm makes and runs, to hold output/mlx to."""

import json
import shutil

import numpy as np
from safetensors import deserialize


def stored(folder):
    """name -> type, shape and bytes, as the safetensors library reads them."""
    return {
        name: (tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"]))
        for shard in folder.glob("*.safetensors")
        for name, tensor in deserialize(shard.read_bytes())
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def converted(source, folder, bits=4, group_size=64, config=None):
    """What mlx_lm.convert makes of the source, or of a copy that has this config."""
    from mlx_lm import convert

    if config:
        source = shutil.copytree(source, folder.with_name(f"{folder.name}-source"))
        (source / "config.json").write_text(json.dumps(config))
    convert(str(source), str(folder), quantize=bits < 16, q_bits=bits, q_group_size=group_size)
    return folder


def differing(ours, theirs):
    first, second = stored(ours), stored(theirs)
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))


def mlx_logits(folder, ids):
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.models.cache import make_prompt_cache

    mx.disable_compile()  # which needs a C++ compiler on Linux
    model, _ = load(str(folder))
    model.set_dtype(mx.float32)  # on a CPU, experts in floats run in no other type
    # Layers that share keys and values find them only in a cache.
    return np.array(model(mx.array([list(ids)]), cache=make_prompt_cache(model))[0])


def with_tensors(source, folder, change):
    """A copy of a checkpoint, with `change(tensors)` for its torch tensors."""
    from safetensors.torch import load_file, save_file

    shard = shutil.copytree(source, folder) / "model.safetensors"
    tensors = {name: each.contiguous() for name, each in change(load_file(shard)).items()}
    shard.unlink()
    save_file(tensors, shard, {"format": "pt"})
    return folder


def with_config(folder, **changes):
    """`...` removes a key."""
    config = {key: value for key, value in (config_of(folder) | changes).items() if value != ...}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
