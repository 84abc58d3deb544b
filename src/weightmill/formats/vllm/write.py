"""output/vllm: what llm-compressor's `model_free_ptq` would make of output/bf16."""

import json
from pathlib import Path

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.formats import safetensors, shards
from weightmill.formats.bf16.write import layout as bf16_layout
from weightmill.formats.cards.folder import Runtime, with_card
from weightmill.formats.inputs import Sources
from weightmill.formats.safetensors import Member
from weightmill.formats.statistics import read_statistics
from weightmill.formats.vllm.config import KEY, quantization_config
from weightmill.formats.vllm.members import members_of
from weightmill.formats.vllm.modules import WEIGHT, Modules, is_routed, modules_of
from weightmill.layout import Batch, Folder, nbytes
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint, is_consolidated
from weightmill.sources.checkpoints.names import CONFIG
from weightmill.sources.lora.adapter import refuse_unsaved_rows
from weightmill.tensors.kernels.compressed import SCHEMES
from weightmill.tensors.recipes.fitted import Feedback
from weightmill.tensors.recipes.rounded import rounded

SHARD_BYTES = 5 << 30
# In the header of each shard whose codes are not the nearest to the source's values.
FITTED = {"rounding": "error feedback"}


def describe(sources: Sources, settings: Settings) -> Folder:
    checkpoint, scheme = sources.source, settings.scheme
    _check_source(checkpoint)
    weights = sources.float_weights(checkpoint)
    refuse_unsaved_rows(checkpoint, sources.opened["source"])
    unadapted = sources.unadapted(weights)
    files = dict(bf16_layout(checkpoint, weights, unadapted).small_files)
    plain = {name: shards.member(name, each, unadapted.get(name)) for name, each in weights.items()}
    # Scales are computed in the type that a matrix has in output/bf16.
    typed = {n: rounded(each, plain[n].dtype.replace("F64", "F32")) for n, each in weights.items()}
    modules = modules_of(checkpoint, typed, SCHEMES[scheme])
    _report_floats(modules, scheme)
    feedback = _feedback(sources, settings, modules)

    members: list[Member] = []
    for name in modules.tensors:
        if name.endswith(WEIGHT) and (module := name.removesuffix(WEIGHT)) in modules.joined:
            layer = {each: modules.tensors[each + WEIGHT] for each in modules.joined[module]}
            members += members_of(module, layer, scheme, feedback.get(module))
        else:
            members.append(plain[name])

    metadata = safetensors.TORCH_METADATA | (FITTED if feedback else {})
    runs, batches = safetensors.split(members, SHARD_BYTES), []
    weight_map: dict[str, str] = {}
    for number, run in enumerate(runs, 1):
        file = shards.shard_name(number, len(runs))
        batches.append(Batch(file, {file: safetensors.layout(run, metadata)}))
        weight_map |= {member.name: file for member in run}
    files[shards.INDEX] = shards.index(checkpoint, weight_map, sum(nbytes(m.data) for m in members))
    declared = {KEY: quantization_config(scheme, modules.ignore)}
    files[CONFIG] = shards.json_file(json.loads(files[CONFIG]) | declared)
    runtime = _runtime(scheme, modules, bool(feedback))
    return Folder(batches, with_card(sources, files, runtime, batches))


def transformers_reads(scheme: str, modules: Modules) -> bool:
    """It widens experts itself, rightly in two schemes, and finds them only as they were saved."""
    if any(map(is_routed, modules.joined)):
        return scheme in ("fp8_dynamic", "w4a16") and not modules.stacks
    # With packed weights, it takes every single expert for packed.
    has_floats = any(
        is_routed(each) and each + WEIGHT in modules.tensors for each in modules.uneven
    )
    return not has_floats or SCHEMES[scheme].bits == 8


def _check_source(checkpoint: Checkpoint) -> None:
    shards.require_tensors(checkpoint, "output/vllm")
    if CONFIG not in checkpoint.companions or is_consolidated(checkpoint):
        raise WrongTarget(
            f"output/vllm needs a checkpoint in transformers' layout, with {CONFIG}, and "
            f"{checkpoint.label} is not one."
        )


def _report_floats(modules: Modules, scheme: str) -> None:
    if stack := next((name for name in modules.tensors if name.endswith(".down_proj_bias")), None):
        warn(f"The experts stay in floats: with biases, as in {stack}, they load only as a stack.")
    if not modules.uneven and not modules.joined:
        raise WrongTarget(
            "The source has no linear layer to quantise, so output/vllm would be a copy."
        )
    if not modules.uneven:
        return
    block = SCHEMES[scheme]
    cause = f"groups of {block.group} do not divide their width"
    if block.height > 1:
        cause = f"they are not whole blocks of {block.height} by {block.group}"
    said = f"{cause}, as with {min(modules.uneven)}. scheme=fp8_dynamic takes any shape."
    if not modules.joined:
        raise WeightmillError(f"scheme={scheme} can hold none of the source's matrices: {said}")
    count = len(modules.uneven)
    warn(f"{count} of {count + len(modules.joined)} matrices stay in floats, because {said}")


def _feedback(sources: Sources, settings: Settings, modules: Modules) -> dict[str, Feedback]:
    """By module. The statistics name the source's tensors, of which a stack has several modules."""
    if settings.calibration is None or settings.scheme != "w4a16":
        return {}
    statistics = read_statistics(Path(settings.calibration))
    sources.opened["calibration"] = statistics.checkpoint
    by_source, found = statistics.by_source(), {}
    for module in modules.joined:
        matrix = modules.tensors[module + WEIGHT]
        measured = by_source.get(matrix.name, [])
        place = int(module.split(".")[-2]) if matrix.name in modules.stacks and measured[1:] else 0
        if place < len(measured) and measured[place].order.size == matrix.cols:
            found[module] = measured[place]
    if not found:
        raise WeightmillError(
            f"The statistics in {settings.calibration} are of another model. Give calibration a "
            "text, to measure this one."
        )
    return found


def _runtime(scheme: str, modules: Modules, is_fitted: bool) -> Runtime:
    summary = f"They are stored as compressed-tensors, in the scheme `{scheme}`."
    if is_fitted:
        summary += " Their codes were chosen with error feedback, from a calibration text."
    if not transformers_reads(scheme, modules):
        summary += " transformers may not read experts that are stored so."
    tags = ("vllm", "compressed-tensors")
    return Runtime("vLLM", "transformers", summary, [["vllm", "serve", "."]], tags=tags)
