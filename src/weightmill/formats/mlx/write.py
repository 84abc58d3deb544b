"""output/mlx: the folder that `mlx_lm.convert` would make."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from weightmill.dtypes import FLOATS, NUMPY
from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.formats import safetensors, shards
from weightmill.formats.cards.folder import Runtime, with_card
from weightmill.formats.inputs import Sources
from weightmill.formats.mlx.config import GENERATION
from weightmill.formats.mlx.model import MlxModel, Parameter, mlx_model
from weightmill.formats.safetensors import Member
from weightmill.layout import Batch, Folder, Piece, Section, nbytes
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.names import CONFIG, is_tokenizer_file, is_vocabulary
from weightmill.sources.lora.adapter import refuse_unsaved_rows
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.tensors.recipes.affine import Affine
from weightmill.tensors.recipes.floats import Floats
from weightmill.tensors.recipes.keeping import kept_affine
from weightmill.tensors.recipes.recipe import Raw
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_rows

FLOAT_BITS = 16
METADATA = {"format": "mlx"}
SHARD_BYTES = 5 << 30
# A recipe holds its scales and biases until its codes are written, so a large matrix has several.
BAND_VALUES = 1 << 27
MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
RANKS, TOKENIZER, TOKENIZER_CONFIG = "tiktoken.model", "tokenizer.json", "tokenizer_config.json"


class Packing(NamedTuple):
    group_size: int
    bits: int


def describe(sources: Sources, settings: Settings) -> Folder:
    model, checkpoint = mlx_model(sources), sources.source
    _require_tokenizer(checkpoint)
    files = shards.companions(replace(checkpoint, companions=carried_files(checkpoint)))
    files |= written_tokenizer(checkpoint, model)
    refuse_unsaved_rows(checkpoint, sources.opened["source"])
    packings = _packings(model, settings)
    members, data = [], {}
    for name, parameter in model.parameters.items():
        for member, pieces in _stored(name, parameter, packings.get(name)):
            members.append(member)
            data[member.name] = pieces

    runs, batches = safetensors.split(members, SHARD_BYTES), []
    weight_map: dict[str, str] = {}
    for number, run in enumerate(runs, 1):
        file = shards.shard_name(number, len(runs))
        ordered = safetensors.in_order(run)
        pieces = [piece for member in ordered for piece in data[member.name]]
        checks = model.checks if number == 1 else ()
        batches.append(
            Batch(file, {file: [safetensors.header(ordered, METADATA), *pieces, *checks]})
        )
        weight_map |= {member.name: file for member in run}

    totals = {
        "total_size": sum(nbytes(member.data) for member in members),
        "total_parameters": sum(_count(*each) for each in model.parameters.items()),
    }
    index = {"metadata": totals, "weight_map": dict(sorted(weight_map.items()))}
    files[shards.INDEX] = shards.json_file(index)
    config = {**model.config, **_scheme(model, packings, settings)}
    files[CONFIG] = shards.json_file(dict(sorted(config.items())))
    bits, group = settings.mlx_bits, settings.mlx_group_size
    summary = (
        f"Matrices have {bits} bits in groups of {group}."
        if packings
        else "They are not quantised."
    )
    runtime = Runtime("MLX", "mlx", summary, [["mlx_lm.chat", "--model", "."]])
    return Folder(batches, with_card(sources, files, runtime, batches))


def carried_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The small files that are copied. Code is never among them."""
    replaced = (RANKS, TOKENIZER_CONFIG) if _needs_code(checkpoint) else ()
    return {
        name: path
        for name, path in checkpoint.companions.items()
        if (is_tokenizer_file(name) or name == GENERATION) and name not in replaced
    }


def written_tokenizer(checkpoint: Checkpoint, model: MlxModel) -> dict[str, bytes]:
    """In place of one that only the source's code can load, the same in transformers' own form."""
    if not _needs_code(checkpoint):
        return {}
    vocabulary = read_vocabulary(checkpoint, text_config(model.config)["vocab_size"])
    path = checkpoint.companions.get(TOKENIZER_CONFIG)
    options = {**(read_json(path) if path else {}), "tokenizer_class": "PreTrainedTokenizerFast"}
    options.pop("auto_map", None)
    return {
        TOKENIZER: json.dumps(vocabulary.definition, ensure_ascii=False).encode(),
        TOKENIZER_CONFIG: shards.json_file(options),
    }


def _needs_code(checkpoint: Checkpoint) -> bool:
    return RANKS in checkpoint.companions and TOKENIZER not in checkpoint.companions


def _require_tokenizer(checkpoint: Checkpoint) -> None:
    names = checkpoint.companions
    if not any(is_vocabulary(name) and name != "tekken.json" for name in names):
        is_mistrals = any(name.startswith(("tekken.json", "tokenizer.model.v")) for name in names)
        raise (WrongTarget if is_mistrals else WeightmillError)(
            f"{checkpoint.label} has no tokenizer in transformers' form, which mlx-lm needs. Copy "
            "tokenizer.json and tokenizer_config.json from the base model to the folder of the "
            "weights."
        )


def _packings(model: MlxModel, settings: Settings) -> dict[str, Packing]:
    if settings.mlx_bits == FLOAT_BITS:
        return {}
    usual, packings, uneven = Packing(settings.mlx_group_size, settings.mlx_bits), {}, []
    for name, parameter in model.parameters.items():
        if not parameter.is_quantisable:
            continue
        if parameter.shape[-1] % usual.group_size:
            uneven.append(name)
        elif parameter.has_eight_bits:
            packings[name] = Packing(math.gcd(64, parameter.shape[-1]), 8)
        else:
            packings[name] = usual
    if uneven:
        warn(
            f"{len(uneven)} matrices stay in floats, because mlx_group_size={usual.group_size} "
            f"does not divide their width. The first is {uneven[0]}, of width "
            f"{model.parameters[uneven[0]].shape[-1]}."
        )
    return packings


def _stored(
    name: str, parameter: Parameter, packing: Packing | None
) -> Iterator[tuple[Member, Sequence[Piece]]]:
    """The tensors that a parameter is saved as: each one's entry in the header, and its bytes."""

    def member(own: str, dtype: str, *width: int) -> Member:
        shape = (*parameter.shape[:-1], *width)
        return Member(own, dtype, shape, Raw(Tensor(own, dtype, shape)))  # for its size only

    dtype = parameter.dtype
    if packing:
        width = parameter.shape[-1]
        bands = (band for part in parameter.parts for band in _bands(part))
        scheme = (packing.bits, packing.group_size, dtype)
        recipes = [kept_affine(band, *scheme) or Affine(band, *scheme) for band in bands]
        module, groups = name.removesuffix(".weight"), width // packing.group_size
        sections = (
            member(name, "U32", width * packing.bits // 32),
            member(f"{module}.scales", dtype, groups),
            member(f"{module}.biases", dtype, groups),
        )
        for number, section in enumerate(sections):
            yield section, [Section(recipe, number) for recipe in recipes]
    elif dtype in FLOATS:
        floats = [Floats(part, dtype) for part in parameter.parts]
        yield member(name, dtype, *parameter.shape[-1:]), floats  # A scalar has no width.
    else:  # MXFP4, whose codes MLX keeps in words
        kind = "U32" if name.endswith(".weight") else dtype
        words = parameter.shape[-1] // NUMPY[kind].itemsize
        yield member(name, kind, words), [*map(Raw, parameter.parts)]


def _bands(matrix: Tensor) -> list[Tensor]:
    if matrix.size <= BAND_VALUES:
        return [matrix]
    height = max(1, BAND_VALUES // matrix.cols)
    starts = range(0, matrix.rows, height)
    return [slice_rows(matrix, start, min(start + height, matrix.rows)) for start in starts]


def _count(name: str, parameter: Parameter) -> int:
    if parameter.dtype in FLOATS:
        return math.prod(parameter.shape)
    return 2 * math.prod(parameter.shape) if name.endswith(".weight") else 0


def _scheme(model: MlxModel, packings: Mapping[str, Packing], settings: Settings) -> dict[str, Any]:
    """The config's account of the quantisation: the usual packing, and each module's other one."""
    usual = {"group_size": settings.mlx_group_size, "bits": settings.mlx_bits, "mode": "affine"}
    has_mxfp4 = any(each.dtype not in FLOATS for each in model.parameters.values())
    if settings.mlx_bits == FLOAT_BITS and not has_mxfp4:
        return {}
    scheme: dict[str, Any] = dict(MXFP4 if has_mxfp4 else usual)
    for name, packing in packings.items():
        if model.parameters[name].has_eight_bits:
            scheme[name.removesuffix(".weight")] = packing._asdict()
        elif has_mxfp4:
            scheme[name.removesuffix(".weight")] = usual
    return {"quantization": scheme, "quantization_config": scheme}
