"""Verifying in tests, and copies of a checkpoint with a fault planted in them."""

import json
import shutil

from safetensors.torch import load_file, save_file
from support import build, settings_for

from weightmill.formats.inputs import Sources
from weightmill.targets import verified_with
from weightmill.verification.verify import verify


def judge(folder, target, **settings):
    """The verification of what now stands at `<folder>/output/<target>`."""
    resolved = settings_for(folder, **settings)
    document = verify(target, folder / "output" / target, Sources(resolved), resolved)
    return json.loads(json.dumps(document, allow_nan=False))


def verified(folder, target, built_from=None, **settings):
    """Build and verify. With `built_from`, the output is made of that and held to `source`."""
    for name in verified_with(target):
        build(folder, name, **(settings | ({"source": built_from} if built_from else {})))
    return judge(folder, target, **settings)


def check(document, name):
    (found,) = (each for each in document["checks"] if each["name"] == name)
    return found


def statuses(document):
    return {each["name"]: each["status"] for each in document["checks"]}


def failed(document):
    names = {name for name, status in statuses(document).items() if status == "failed"}
    assert document["passed"] is (not names)
    return names


def edited(source, folder, tensors=None, **json_files):
    """A copy whose tensors and JSON files, such as `config=`, functions have changed in place."""
    shutil.copytree(source, folder)
    if tensors:
        edit_shard(folder / "model.safetensors", tensors)
    for stem, change in json_files.items():
        edit_json(folder / f"{stem}.json", change)
    return folder


def edit_shard(path, change):
    held = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(held)
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in held.items()}, path)


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.unlink()
    path.write_text(json.dumps(content))


def edit_bytes(path, change):
    content = bytearray(path.read_bytes())
    change(content)
    path.unlink()
    path.write_bytes(content)


def in_fp8(source, folder, block=(32, 48)):
    """The checkpoint with its projections in block FP8. The default blocks are ragged."""
    import torch

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight") or "experts" in name]:
            weight = tensors[name]
            rows, cols = (-(-size // side) for size, side in zip(weight.shape, block, strict=True))
            scales = weight.abs().max() / 400 * (1 + torch.arange(rows * cols).view(rows, cols))
            spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            codes = weight / spread[: weight.shape[0], : weight.shape[1]]
            tensors[name], tensors[f"{name}_scale_inv"] = codes.to(torch.float8_e4m3fn), scales

    scheme = {"quant_method": "fp8", "weight_block_size": list(block)}
    return edited(source, folder, quantise, config=lambda c: c.update(quantization_config=scheme))
