"""output/vllm: its tensors and its config are held to the source, and transformers runs it."""

import io
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from safetensors import safe_open

from weightmill.dtypes import NUMPY, Array
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Weight
from weightmill.formats.vllm.config import KEY, quantization_config, scheme_in
from weightmill.formats.vllm.modules import WEIGHT, Modules, modules_of
from weightmill.formats.vllm.write import FITTED, transformers_reads
from weightmill.settings import Settings
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import CONFIG
from weightmill.tensors.kernels.compressed import FP4, FP8, INT4, SCHEMES, Scheme
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.verification.behaviour import check_behaviour
from weightmill.verification.bf16 import (
    checkpoint_subject,
    companion_faults,
    folder_logits,
    unquantised_config,
)
from weightmill.verification.bounds import FAINT, Tolerance, loosened, tolerance
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.fields import field_faults
from weightmill.verification.folders import check_sums
from weightmill.verification.logits import LIMITS
from weightmill.verification.rounding import Quantised
from weightmill.verification.scales import BF16_RELATIVE, FP4_LEVELS, Scales
from weightmill.verification.shards import HARMLESS, Shards, index_faults, read_shards
from weightmill.verification.source import Rederived
from weightmill.verification.tensors import check_tensors

# The value of each code.
VALUES = {
    FP8: np.arange(256, dtype=np.uint8).view(NUMPY["F8_E4M3"]).astype(np.float32),
    INT4: np.arange(-8, 8, dtype=np.float32),
    FP4: np.concatenate([FP4_LEVELS[7:], -FP4_LEVELS[7:]]).astype(np.float32),
}
# Under this share of a matrix's largest value, a group may vanish beside those that share a scale.
FAINT_BESIDE = 2.0**-14
# What compressed-tensors may add to the config, and no runtime computes with.
NOTES = (
    r"(.*\.)?(observer(_kwargs)?|actorder|zp_dtype|scale_dtype|block_structure|version"
    r"|global_compression_ratio|\w*(sparsity|transform)_config|ignore)"
)


@dataclass(frozen=True, eq=False)
class Decompressed(Tensor):
    """Codes times scales, by arithmetic of its own."""

    scheme: Scheme
    codes: Stored  # as bytes
    scales: Stored
    overall: float

    def steps(self, rows: range) -> Array:
        """For each group of each row."""
        height = self.scheme.height
        down = range(rows.start // height, -(-rows.stop // height))
        scales = self.scales.read(down, range(self.scales.cols)).astype(np.float32)
        steps: Array = scales[np.array(rows) // height - down.start] / np.float32(self.overall)
        return steps

    def read(self, rows: range, cols: range) -> Array:
        codes = self.codes.read(rows, range(self.codes.cols))
        if self.scheme.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), -1)
        steps = self.steps(rows).repeat(self.scheme.group or self.cols, axis=1)
        window = slice(cols.start, cols.stop)
        with np.errstate(all="ignore"):
            values: Array = VALUES[self.scheme.codes].take(codes[:, window]) * steps[:, window]
        return values


def recognise(path: Path, settings: Settings) -> Recognised | None:
    scheme = scheme_in(read_json(path / CONFIG)) if (path / CONFIG).is_file() else None
    # Beside a quantised checkpoint, it is that checkpoint with its MTP layers.
    is_ours = scheme is not None and settings.quantized is None
    return Recognised("vllm", {"scheme": scheme}) if is_ours else None


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    source, name = sources.source, settings.scheme
    extra = frozenset(each for each in source.companions if each.endswith(".safetensors"))
    shards = cache(partial(read_shards, path, extra))
    weights = cache(lambda: _weights(shards().tensors, name))
    true = sources.float_weights(source)
    modules = modules_of(source, true, SCHEMES[name])

    def tensors() -> Finding:
        exact = {each for each, tensor in true.items() if tensor is source.tensors.get(each)}
        exact -= {each for each, held in weights().items() if held.encoding == name}
        allowance = partial(_allowance, sources, _is_fitted(path, shards()))
        return check_tensors(modules.tensors, weights(), exact, allowance)

    def logits() -> Finding:
        if not find_spec("compressed_tensors"):
            raise NotRun("compressed-tensors is not installed: pip install compressed-tensors")
        widened = None if transformers_reads(name, modules) else _as_saved(weights(), modules)
        runtime = "transformers" if widened is None else "transformers, given the tensors"
        own, unquantised = (partial(folder_logits, path, each) for each in (widened, true))
        subject = checkpoint_subject(source, true)
        with redirect_stderr(io.StringIO()):  # compressed-tensors' progress bars have no switch
            return check_behaviour(sources, subject, LIMITS["f32"], runtime, own, unquantised)

    return {
        "checksums": lambda: check_sums(path),
        "indexes": lambda: Finding(
            [*index_faults(path, shards()), *companion_faults(path, sources)]
        ),
        "configuration": lambda: Finding(
            [
                *_config_faults(path, sources, name),
                *_layer_faults(path, sources, modules, weights()),
            ]
        ),
        "tensors": tensors,
        "logits": logits,
    }


def _weights(tensors: Mapping[str, Stored], name: str) -> dict[str, Weight]:
    """Each quantised matrix as one weight."""
    rest, weights = dict(tensors), {}
    for scale in (each for each in tensors if each.endswith(".weight_scale")):
        module = scale.removesuffix(".weight_scale")
        weights[module + WEIGHT] = Weight(_take_matrix(rest, module, SCHEMES[name]), name)
    return weights | {each: Weight(held, held.dtype.lower()) for each, held in rest.items()}


def _take_matrix(tensors: dict[str, Stored], module: str, scheme: Scheme) -> Decompressed:
    def take(part: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Stored:
        held = tensors.pop(f"{module}.{part}", None)
        if (
            held is None
            or held.dtype not in dtypes
            or held.shape != (shape or (held.rows, held.cols))
        ):
            raise WeightmillError(f"{module}.{part} is missing, or has another type or shape")
        return held

    part, dtype = {FP8: ("weight", "F8_E4M3"), INT4: ("weight_packed", "I32")}.get(
        scheme.codes, ("weight_packed", "U8")
    )
    codes = take(part, (dtype,))
    codes = replace(codes, dtype="U8", shape=(codes.rows, codes.cols * NUMPY[dtype].itemsize))
    shape = codes.rows, codes.cols * 8 // scheme.bits
    floats = ("F8_E4M3",) if scheme.codes == FP4 else ("BF16", "F16", "F32")
    scales, overall = take("weight_scale", floats, scheme.scales_shape(*shape)), 1.0
    if scheme.codes == FP4:
        overall = take("weight_global_scale", ("F32",), (1,)).load().item()
    if scheme.codes == INT4 and tuple(take("weight_shape", ("I64",), (2,)).load()) != shape:
        raise WeightmillError(f"{module}.weight_shape is not the shape of its codes")
    return Decompressed(module + WEIGHT, "F32", shape, scheme, codes, scales, overall)


def _is_fitted(path: Path, shards: Shards) -> bool:
    with safe_open(path / min(shards.weight_map.values()), "numpy") as file:
        return bool(FITTED.items() <= (file.metadata() or {}).items())


def _allowance(
    sources: Rederived, fitted: bool, true: Tensor, weight: Weight
) -> Tolerance | Quantised:
    held = weight.values
    if not isinstance(held, Decompressed):
        return loosened(tolerance(true, weight), sources.merging_error)
    group, values = held.scheme.group or held.cols, VALUES[held.scheme.codes]
    block, levels = math.gcd(group, held.cols), np.unique(values[np.isfinite(values)])

    def scales(rows: range) -> Scales:
        steps = held.steps(rows).repeat(group // block, axis=1)[:, : held.cols // block]
        # A merged weight, and then its quotient, are each rounded to BF16.
        return Scales(levels, steps.reshape(-1, 1), step_error=2 * BF16_RELATIVE)

    peak = max(float(np.abs(chunk.astype(np.float32)).max()) for chunk in true.chunks())
    # Zero is a level, so no value is further off than its own size.
    allowed = Quantised(block, 1.0, max(FAINT, peak * FAINT_BESIDE), scales, fitted=fitted)
    return loosened(allowed, sources.merging_error)


def _config_faults(path: Path, sources: Rederived, scheme: str) -> Iterator[str]:
    found = read_json(path / CONFIG)
    if scheme_in(found) != scheme:
        yield f"{CONFIG} does not declare the scheme {scheme}"
        return
    declared, wanted = dict(found.pop(KEY)), quantization_config(scheme, [])
    for config in (declared, wanted):  # The name of the group means nothing.
        [config["config_groups"]] = config["config_groups"].values()
    yield from field_faults(
        f"in {CONFIG},", unquantised_config(sources.source.config), found, HARMLESS
    )
    yield from field_faults(f"in {KEY},", wanted, declared, NOTES)


def _layer_faults(
    path: Path, sources: Rederived, modules: Modules, weights: Mapping[str, Weight]
) -> Iterator[str]:
    """What vLLM needs: `ignore` names what is in floats, and the parts of a layer are alike."""
    ignore = read_json(path / CONFIG).get(KEY, {}).get("ignore") or []
    patterns = [each[3:] if each.startswith("re:") else re.escape(each) + "$" for each in ignore]
    is_ignored = re.compile("|".join(f"(?:{each})" for each in patterns) or "(?!)").match
    quantised = {
        name.removesuffix(WEIGHT): weight.values
        for name, weight in weights.items()
        if isinstance(weight.values, Decompressed)
    }
    if not is_ignored("lm_head") and "lm_head" not in quantised:
        yield "lm_head is in floats, and ignore does not list it"
    for name, weight in weights.items():
        module = name.removesuffix(WEIGHT)
        is_linear = name.endswith(WEIGHT) and len(weight.values.shape) == 2 and "embed" not in name
        if (
            is_linear
            and bool(is_ignored(module)) == (module in quantised)
            and not module.endswith("norm")
        ):
            state = (
                "quantised, and ignore lists it"
                if module in quantised
                else "in floats, and ignore does not list it"
            )
            yield f"{module} is {state}"
    for module, group in modules.joined.items():
        overall = {quantised[each].overall if each in quantised else None for each in group}
        if len(overall) > 1:
            yield f"vLLM joins {module} to matrices of another scheme or global scale"
        elif module not in quantised and not sources.foreign:
            yield f"{module} is not quantised"


def _as_saved(weights: Mapping[str, Weight], modules: Modules) -> dict[str, Tensor]:
    """The folder's values under the source's names."""
    tensors = {name: weight.values for name, weight in weights.items()}
    parts = {name for each in modules.stacks.values() for expert in each.experts for name in expert}
    if missing := sorted(parts - tensors.keys()):
        raise WeightmillError(f"{missing[0]} is missing from the output")
    stacks = {name: each.rejoined(tensors) for name, each in modules.stacks.items()}
    return {name: tensor for name, tensor in tensors.items() if name not in parts} | stacks
