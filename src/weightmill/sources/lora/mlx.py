"""An adapter that mlx-lm trained, read as PEFT would have saved it."""

import reprlib
from collections.abc import Mapping
from typing import Any

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.names import ADAPTER_CONFIG
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import transpose

FUSE = "Merge it with mlx_lm.fuse --dequantize, and use the saved model as the source."


def is_mlx(fields: Mapping[str, Any]) -> bool:
    return "peft_type" not in fields and bool({"lora_parameters", "fine_tune_type"} & set(fields))


def as_peft_fields(fields: Mapping[str, Any], label: str) -> dict[str, Any]:
    kind, parameters = fields.get("fine_tune_type", "lora"), fields.get("lora_parameters")
    if kind != "lora":
        raise WeightmillError(
            f"{label} is an MLX fine-tune of the type {reprlib.repr(kind)}, and only lora is "
            f"supported. {FUSE}"
        )
    match parameters:
        case {"rank": int(rank), "scale": int(scale) | float(scale)} if abs(scale) < 1e9:
            return {
                "peft_type": "LORA",
                "base_model_name_or_path": fields.get("model"),
                "r": rank,
                "lora_alpha": scale * rank,
                "from_mlx": True,
            }
    raise WeightmillError(
        f"{ADAPTER_CONFIG} of {label} must give MLX's lora_parameters a rank and a scale."
    )


def as_peft_factors(a: Tensor, b: Tensor, is_embedding: bool) -> tuple[Tensor, Tensor]:
    """A and B such that the update of the weight, as MLX holds it, is `B @ A`."""
    if len(a.shape) == 3 or len(b.shape) == 3:  # one pair for each expert
        return a, b
    return (b, a) if is_embedding else (transpose(a), transpose(b))
