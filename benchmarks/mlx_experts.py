"""The peer of output/experts: GraniteMoE's experts through MLX's quantiser, in the same layouts.

Usage: mlx_experts.py CHECKPOINT_FOLDER. It writes no indexes and no checksums.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np


def main(source: Path) -> None:
    mx = import_module("mlx.core")
    mx.set_default_device(mx.cpu)
    weights = mx.load(str(source / "model.safetensors"))
    for layer in range(json.loads((source / "config.json").read_bytes())["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.block_sparse_moe"
        gate, up = mx.split(weights.pop(f"{prefix}.input_linear.weight"), 2, axis=1)
        down = weights.pop(f"{prefix}.output_linear.weight")
        packed = {}
        for projection, stack in {"gate_proj": gate, "up_proj": up, "down_proj": down}.items():
            parts = mx.quantize(mx.contiguous(stack), group_size=64, bits=4)
            for kind, part in zip(("weight", "scales", "biases"), parts, strict=True):
                packed[f"{projection}.{kind}"] = part
                np.asarray(part.view(mx.uint8)).tofile(f"layer{layer:02}.{projection}.{kind}.bin")
        for expert in range(len(down)):
            tensors = {name: part[expert] for name, part in packed.items()}
            mx.save_safetensors(f"layer{layer:02}_expert{expert:03}.safetensors", tensors)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
