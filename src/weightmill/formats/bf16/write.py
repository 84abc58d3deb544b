"""output/bf16: the checkpoint itself, with FP8 and packed weights widened."""

from collections.abc import Mapping
from typing import Any

from weightmill.formats import safetensors, shards
from weightmill.formats.cards.folder import publishable
from weightmill.formats.inputs import Sources
from weightmill.layout import Batch, Folder, nbytes
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS
from weightmill.sources.checkpoints.mtp import mtp_prefixes, warn_of_absent_mtp
from weightmill.sources.checkpoints.names import CONFIG, PARAMS, WEIGHTS_KEY
from weightmill.sources.lora.adapter import refuse_unsaved_rows
from weightmill.tensors.recipes.tensor import Tensor

# A runtime that finds one of these takes the weights to be quantised.
QUANTISATION_FILES = (
    "hf_quant_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
)
# The output's weights have the usual names, whatever the source's were called.
DROPPED_KEYS = (*CONFIG_KEYS, "quantization", WEIGHTS_KEY)


def describe(sources: Sources, settings: Settings) -> Folder:
    checkpoint = sources.source
    shards.require_tensors(checkpoint, "output/bf16")
    warn_of_absent_mtp(checkpoint.config, mtp_prefixes(checkpoint.config, checkpoint.tensors))
    weights = sources.float_weights(checkpoint)
    refuse_unsaved_rows(checkpoint, sources.opened["source"])
    folder = layout(checkpoint, weights, sources.unadapted(weights))
    return Folder(folder.batches, publishable(sources, folder.small_files))


def layout(
    checkpoint: Checkpoint, weights: Mapping[str, Tensor], unadapted: Mapping[str, Tensor]
) -> Folder:
    batches, weight_map, total_size = [], {}, 0
    for shard, names in shards.placement(checkpoint, weights).items():
        members = [shards.member(name, weights[name], unadapted.get(name)) for name in names]
        batches.append(
            Batch(shard, {shard: safetensors.layout(members, safetensors.TORCH_METADATA)})
        )
        weight_map.update(dict.fromkeys(names, shard))
        total_size += sum(nbytes(member.data) for member in members)

    files = shards.companions(checkpoint)
    for name in QUANTISATION_FILES:
        files.pop(name, None)
    if CONFIG in files:
        files[CONFIG] = shards.json_file(_unquantized(checkpoint.config))
    if PARAMS in files:
        params = read_json(checkpoint.companions[PARAMS])
        if (plain := _unquantized_params(params)) != params:
            files[PARAMS] = shards.json_file(plain)
    files[shards.INDEX] = shards.index(checkpoint, weight_map, total_size)
    return Folder(batches, files)


def _unquantized_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if not key.startswith("quantization")}


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in DROPPED_KEYS}
    for key, value in plain.items():
        if key.endswith("_config") and isinstance(value, Mapping):
            plain[key] = _unquantized(value)
        elif key in ("dtype", "torch_dtype") and str(value).startswith("float8"):
            plain[key] = "bfloat16"
    return plain
