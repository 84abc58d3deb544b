"""The experts that the settings select from a source."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.experts import (
    PROJECTIONS,
    Layer,
    canonical_name,
    names_by_layer,
    read_layer,
)
from weightmill.sources.checkpoints.fp8 import refuse_mxfp4
from weightmill.sources.checkpoints.mtp import mtp_prefixes, text_config, warn_of_absent_mtp
from weightmill.sources.checkpoints.names import SPLIT_META
from weightmill.sources.checkpoints.packed import open_split, read_split_meta
from weightmill.tensors.recipes.tensor import Tensor

COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")


def expert_weights(sources: Sources, settings: Settings) -> dict[str, Tensor]:
    """The selected matrices under canonical names, as `experts_reader` gives them back."""
    return {
        canonical_name(number, expert, projection): matrix
        for number, layer in select(sources, settings).items()
        for projection, matrices in layer.items()
        for expert, matrix in enumerate(matrices)
    }


def select(sources: Sources, settings: Settings) -> dict[int, Layer]:
    """The selected projections of the selected layers, in order."""
    checkpoint, names = _open(sources, settings)
    chosen = {name: checkpoint.tensors[name] for held in names.values() for name in held}
    if sources.adapter is not None:
        weights = sources.weights(checkpoint)
    elif any(name.endswith(".biases") for name in chosen):  # MLX's affine codes pass through
        weights = chosen
    else:
        # Other weights in the same shards may have their scales in shards that are absent.
        weights = sources.weights(replace(checkpoint, tensors=chosen))
    # Unpacking, and leaving MLX's layout, gives weights new names.
    mtp = mtp_prefixes(checkpoint.config, weights) if sources.adapter else ()
    named = tuple(prefix for prefix in mtp if "mtp" in prefix)
    renamed = names_by_layer(
        name for name in weights if name not in checkpoint.tensors and not name.startswith(named)
    )

    problems = Problems()
    layers = {}
    for number, held in names.items():
        with problems.gathering():
            tensors = {
                name: weights[name] for name in (*held, *renamed.get(number, ())) if name in weights
            }
            if not tensors:
                raise WeightmillError(f"{held[0]} has no weight beside it. Get a complete copy.")
            layer = read_layer(tensors, checkpoint.tensors, checkpoint.config)
            _require_declared_count(number, layer, checkpoint.config)
            layers[number] = _projections(layer, settings.expert_projections)
        if problems.found and isinstance(problems.found[0], WrongTarget):
            raise problems.found[0]  # every other layer would say the same
    problems.raise_if_any()
    return layers


def _open(sources: Sources, settings: Settings) -> tuple[Checkpoint, dict[int, list[str]]]:
    """The checkpoint, and the names of each selected layer's expert tensors."""
    names: dict[int, list[str]] = {}

    def wanted(config: Mapping[str, Any], present: Sequence[str]) -> list[str]:
        refuse_mxfp4(config, "output/experts")
        names.update(_selected_names(config, present, settings.expert_layers))
        return [name for held in names.values() for name in held]

    # An adapter is checked against the whole model, whichever part of it we pack.
    checkpoint = sources.subset(wanted) if sources.adapter is None else sources.source
    if not checkpoint.tensors and (checkpoint.folder / SPLIT_META).exists() and not checkpoint.pap:
        layers = _selected(read_split_meta(checkpoint.folder)[0], settings.expert_layers)
        checkpoint = open_split(checkpoint, layers)
    if not names:  # there was no index to choose from
        wanted(checkpoint.config, list(checkpoint.tensors))
    return checkpoint, names


def _selected_names(
    config: Mapping[str, Any], names: Sequence[str], selection: Collection[int] | None
) -> dict[int, list[str]]:
    prefixes = mtp_prefixes(config, names)
    layers = names_by_layer(name for name in names if not name.startswith(prefixes))
    left_out = []
    for prefix in prefixes:
        extra = names_by_layer(name for name in names if name.startswith(prefix))
        # DeepSeek's MTP layer has a number of its own to be asked for by. Qwen's counts from 0.
        if "mtp" not in prefix and selection is not None:
            layers.update(extra)
        elif extra and selection is None:
            left_out.append(prefix)
    if not layers:
        raise WrongTarget(
            "The source has no expert tensors, such as mlp.experts.0.gate_proj.weight or "
            "mlp.experts.gate_up_proj. output/experts needs the checkpoint of a mixture of experts."
        )
    warn_of_absent_mtp(config, prefixes)
    if left_out:
        warn(f"The experts of the MTP layers ({', '.join(left_out)}) are left out.")
    return {number: layers[number] for number in _selected(layers, selection)}


def _selected(layers: Collection[int], selection: Collection[int] | None) -> list[int]:
    """A range such as 0-9 may take in dense layers, but must not run past the model."""
    if selection is None:
        return sorted(layers)
    chosen = sorted(set(layers) & set(selection))
    if not chosen or max(selection) > max(layers):
        wrong = [str(n) for n in sorted(selection) if not chosen or n > max(layers)]
        raise WeightmillError(
            f"expert_layers names layer {', '.join(wrong[:8])}, which has no experts. The layers "
            f"with experts are {', '.join(map(str, sorted(layers)))}."
        )
    return chosen


def _require_declared_count(number: int, layer: Layer, config: Mapping[str, Any]) -> None:
    """Nothing in the tensors shows that the last experts are missing."""
    matrices = next(iter(layer.values()))
    for key in COUNT_KEYS:
        declared = text_config(config).get(key)
        if type(declared) is int and declared > len(matrices):
            raise WeightmillError(
                f"Layer {number} has {len(matrices)} experts, up to {matrices[-1].name}, and "
                f"config.json gives {key} as {declared}. Get a complete copy of the checkpoint."
            )


def _projections(layer: Layer, selection: Collection[str]) -> Layer:
    if missing := [name for name in selection if name not in layer]:
        held = " and ".join(sorted({matrices[0].name for matrices in layer.values()}))
        raise WrongTarget(
            f"output/experts holds gated experts, and the expert of {held} has no "
            f"{' or '.join(missing)}."
        )
    return {name: layer[name] for name in PROJECTIONS if name in selection}
