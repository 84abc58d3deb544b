"""A checkpoint's weights as transformers holds those of a model that is not quantised."""

from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.fp8 import quantization_holder, widen
from weightmill.sources.checkpoints.layouts import rearranged
from weightmill.sources.checkpoints.packings.unpack import unpack
from weightmill.tensors.recipes.tensor import Tensor


def plain_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = widen(unpacked_weights(checkpoint), quantization_holder(checkpoint))
    return rearranged(tensors, has_code="auto_map" in checkpoint.config)


def unpacked_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The first step alone: each packed weight as a `Coded`, under the name of a plain one."""
    return unpack(checkpoint.tensors, quantization_holder(checkpoint), checkpoint.samples)
