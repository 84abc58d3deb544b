"""q8_0 blocks that go from one GGUF file to another as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.tensors.kernels.faults import NotFinite
from weightmill.tensors.recipes.recipe import Raw, naming_faults

_HALVES_IN_A_BLOCK = 17  # the scale, then 32 codes


@dataclass(frozen=True, eq=False)
class KeptBlocks(Raw):
    """Refuses a scale that is NaN or infinite. Encoding the values again could change them."""

    def chunks(self) -> Iterator[Array]:
        with naming_faults(self.tensor, "q8_0"):
            for chunk in self.tensor.chunks():
                if not np.isfinite(chunk.view(np.float16)[:, ::_HALVES_IN_A_BLOCK]).all():
                    raise NotFinite
                yield chunk
