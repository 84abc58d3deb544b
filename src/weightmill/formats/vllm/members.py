"""The tensors that a quantised linear layer is saved as."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from weightmill.formats.safetensors import Member
from weightmill.layout import Piece, Section
from weightmill.tensors.kernels.compressed import FP4, FP8, INT4, SCHEMES
from weightmill.tensors.recipes.compressed import Compressed, SharedScale
from weightmill.tensors.recipes.fitted import Feedback
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.keeping import kept_int4, kept_nvfp4
from weightmill.tensors.recipes.recipe import Raw
from weightmill.tensors.recipes.tensor import Tensor


def members_of(
    module: str, layer: Mapping[str, Tensor], name: str, feedback: Feedback | None
) -> Iterator[Member]:
    """`layer` has the matrices that vLLM joins, by module, and `name` is the scheme's."""
    scheme, matrix = SCHEMES[name], layer[module]
    others = tuple(each for other, each in layer.items() if other != module and scheme.codes == FP4)
    recipe = Compressed(matrix, name, others, feedback)
    pieces = _kept(recipe) or [Section(recipe, number) for number in range(len(recipe.sizes))]
    rows, cols = matrix.shape
    if scheme.codes == FP8:
        yield Member(f"{module}.weight", "F8_E4M3", (rows, cols), pieces[0])
    elif scheme.codes == INT4:
        yield Member(f"{module}.weight_packed", "I32", (rows, cols // 8), pieces[0])
        yield Member(f"{module}.weight_shape", "I64", (2,), np.array([rows, cols], "<i8").tobytes())
    else:
        yield Member(f"{module}.weight_packed", "U8", (rows, cols // 2), pieces[0])
        yield Member(f"{module}.weight_global_scale", "F32", (1,), pieces[2])
    shape = scheme.scales_shape(rows, cols)
    yield Member(f"{module}.weight_scale", recipe.scale_dtype, shape, pieces[1])


def _kept(recipe: Compressed) -> Sequence[Piece] | None:
    """The recipe's sections from a packed source's own codes, if the scheme can hold them."""
    scheme = SCHEMES[recipe.scheme]
    if scheme.codes == INT4 and (int4 := kept_int4(recipe.tensor, 128)):
        return Raw(int4[0]), Floats(int4[1], recipe.scale_dtype)
    fp4 = kept_nvfp4(recipe.tensor) if scheme.codes == FP4 else None
    if fp4 and all(map(kept_nvfp4, recipe.fused)):
        shared = tuple(kept[2] for kept in map(kept_nvfp4, recipe.fused) if kept)
        return Raw(fp4[0]), Raw(fp4[1]), SharedScale(fp4[2], shared)
    return None
