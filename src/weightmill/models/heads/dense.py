"""sentence-transformers' Dense modules after the pooling, of which llama.cpp can apply two."""

from dataclasses import replace
from functools import partial

from weightmill.errors import WeightmillError, WrongTarget
from weightmill.models.heads.pooling import module_config
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Rows, Values
from weightmill.models.reading.rows import Weight
from weightmill.models.reading.weights import Weights
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.modules import Module, modules_of
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.recipes.tensor import Tensor


def dense_rows(c: Config) -> Rows:
    for name, matrix in _matrices(c).items():
        yield Weight((), matrix.shape, name, read=partial(_given, matrix))


def dense_fields(c: Config) -> Values:
    return {
        f"{name}_feat_{side}": size
        for name, matrix in _matrices(c).items()
        for side, size in (("in", matrix.cols), ("out", matrix.rows))
    }


def _given(matrix: Tensor, saved: Weights, row: Weight) -> list[Tensor]:
    return [matrix]


def _matrices(c: Config) -> dict[str, Tensor]:
    checkpoint = c.saved.checkpoint
    modules = [each for each in modules_of(checkpoint) if each.kind != "Dropout"]
    dense = [each for each in modules if each.kind == "Dense"]
    if c.task != "embed" or "Dense" not in c.modules or not dense:
        return {}
    matrices = [_matrix(checkpoint, module) for module in dense]
    widths = [c.d_model, *(matrix.rows for matrix in matrices)]
    follows = [each.kind for each in modules[1 : 2 + len(dense)]] == [
        "Pooling",
        *["Dense"] * len(dense),
    ]
    if len(dense) > 2 or not follows or widths != [*(m.cols for m in matrices), c.d_model]:
        raise WrongTarget(
            f"llama.cpp cannot apply the Dense modules of {checkpoint.label}. It has one or two, "
            f"straight after the pooling, that lead from {c.d_model} values back to {c.d_model}."
        )
    return dict(zip(("dense_2", "dense_3"), matrices, strict=False))


def _matrix(checkpoint: Checkpoint, module: Module) -> Tensor:
    config, name = module_config(checkpoint, module), f"{module.folder}/model.safetensors"
    if name not in checkpoint.companions:
        raise WeightmillError(
            f"{checkpoint.label} lacks {name}. Copy the whole folder again, or load the model in "
            "sentence-transformers and save it, which writes that file."
        )
    tensors = read_header(checkpoint.companions[name])
    is_linear = str(config.get("activation_function")).endswith(".Identity")
    is_plain = is_linear and not config.get("use_residual") and list(tensors) == ["linear.weight"]
    if not is_plain or len(tensors["linear.weight"].shape) != 2:
        raise WrongTarget(
            f"{module.folder} of {checkpoint.label} is not one matrix alone, and llama.cpp's Dense "
            "modules have no bias, activation or residual."
        )
    return replace(tensors["linear.weight"], name=f"{module.folder}/linear.weight")
