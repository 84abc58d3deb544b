"""The source as verification sees it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.fp8 import quantization_holder
from weightmill.sources.checkpoints.plain import unpacked_weights
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.scales import BF16_RELATIVE
from weightmill.verification.widening import widened

Result = TypeVar("Result")


class Rederived(Sources):
    """The same inputs, with FP8 scales applied by verification's own code."""

    def __init__(self, settings: Settings, *, foreign: bool = False) -> None:
        super().__init__(settings)
        self.foreign = foreign  # whether another program may have made the output
        self.packed: dict[str, Coded] = {}  # those of the weights that were asked for
        self._results: dict[str | bytes, Any] = {}

    def once(self, key: str | bytes, compute: Callable[[], Result]) -> Result:
        """For what several checks need, such as those of each file of a release."""
        if key not in self._results:
            self._results[key] = compute()
        result: Result = self._results[key]
        return result

    @property
    def merging_error(self) -> float:
        """PEFT rounds an adapter's update, and then the merged weight, to the model's own type."""
        return 2 * BF16_RELATIVE if self.foreign and "adapter" in self.opened else 0.0

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        tensors = unpacked_weights(checkpoint)
        self.packed |= {name: each for name, each in tensors.items() if isinstance(each, Coded)}
        # This leaves no FP8 for the build's widening to find.
        tensors = widened(tensors, quantization_holder(checkpoint))
        return super().weights(replace(checkpoint, tensors=tensors))
