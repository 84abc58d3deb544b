"""The `quantization_config` of each scheme, as compressed-tensors writes it."""

from collections.abc import Mapping
from typing import Any

KEY, METHOD = "quantization_config", "compressed-tensors"
_STATIC = {"dynamic": False, "group_size": None, "symmetric": True}
_FP8 = _STATIC | {"num_bits": 8, "type": "float"}
_DYNAMIC = _FP8 | {"dynamic": True}
_NVFP4 = {"type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_TELLING = ("num_bits", "type", "strategy", "group_size", "block_structure", "symmetric")
# The format, how the weights are quantised, and how the runtime quantises their inputs.
_GROUPS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "fp8_dynamic": (
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _DYNAMIC | {"strategy": "token"},
    ),
    "fp8_block": (
        "float-quantized",
        _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        _DYNAMIC | {"strategy": "group", "group_size": 128},
    ),
    "w4a16": (
        "pack-quantized",
        _STATIC | {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128},
        None,
    ),
    "nvfp4a16": (
        "nvfp4-pack-quantized",
        _STATIC | _NVFP4 | {"num_bits": 4, "group_size": 16},
        None,
    ),
}


def quantization_config(scheme: str, ignore: list[str]) -> dict[str, Any]:
    stored, weights, inputs = _GROUPS[scheme]
    group = {
        "format": stored,
        "input_activations": inputs and dict(sorted(inputs.items())),
        "output_activations": None,
        "targets": ["Linear"],
        "weights": dict(sorted(weights.items())),
    }
    return {
        "config_groups": {scheme.upper(): group},
        "format": stored,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": METHOD,
        "quantization_status": "compressed",
    }


def scheme_in(config: Mapping[str, Any]) -> str | None:
    """Which of our schemes a model's config declares, whoever wrote it."""
    declared = config.get(KEY)
    is_theirs = isinstance(declared, dict) and declared.get("quant_method") == METHOD
    groups = declared.get("config_groups") if isinstance(declared, dict) and is_theirs else None
    match list(groups.values()) if isinstance(groups, dict) else None:
        case [{"weights": dict(found)}]:
            for scheme, (_, weights, _) in _GROUPS.items():
                if all(found.get(key) == weights.get(key) for key in _TELLING):
                    return scheme
    return None
