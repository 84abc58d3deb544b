"""The source as verification sees it."""

from dataclasses import replace

from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.widening import widened


class Rederived(Sources):
    """The same inputs, with FP8 scales applied by verification's own code."""

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        # This leaves no FP8 for the build's widening to find.
        tensors = widened(checkpoint.tensors, checkpoint.config)
        return super().weights(replace(checkpoint, tensors=tensors))
