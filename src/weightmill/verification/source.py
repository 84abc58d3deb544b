"""The source as verification sees it."""

from weightmill.checkpoints.adapter import merge
from weightmill.checkpoints.checkpoint import Checkpoint
from weightmill.recipes.tensor import Tensor
from weightmill.sources import Sources
from weightmill.verification.widening import widened


class Rederived(Sources):
    """The same inputs, with FP8 scales applied by verification's own code."""

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        tensors = widened(checkpoint.tensors, checkpoint.config)
        if self.adapter is None:
            return tensors
        return merge(tensors, checkpoint.config, self.adapter)
