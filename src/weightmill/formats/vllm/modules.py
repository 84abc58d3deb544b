"""Which matrices of a checkpoint are quantised, and which of them vLLM joins into one layer.

A family's table says which are not plain matrices. For any other model, transformers' names do.
"""

import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.models.reading.linears import Linears, linear_layers
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.mtp import mtp_prefixes
from weightmill.tensors.kernels.compressed import Scheme
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, split, stack, transpose, unstack

WEIGHT = ".weight"
_IN_LAYER = re.compile(r"(?:.*?\.)??(?:layers?|h|blocks?)\.[0-9]+\.(.+)")
# All that lies under such a name stays as it is.
_TOWER = re.compile(r"(?:^|\.)(\w*(?:vision|visual|audio|image|projector|connector)\w*)\.")
# Routers and other small matrices that steer a layer, and what is no linear layer.
_STEERING = re.compile(
    r"""
    (^|\.)(gate | \w*expert_gate | in_proj_(a|b|ba) | dt_proj)$
    | router | norm | embed | relative_attention_bias | indexer | compressor | altup | (^|\.)hc_
    """,
    re.VERBOSE,
)
_STACK = re.compile(r"(.+)\.(?:experts\.(gate_up|down)_proj|(in|out)put_linear)(?:\.weight)?")
_EXPERT = re.compile(r"(.+\.experts)\.[0-9]+\.\w+")
# From `packed_modules_mapping` in vLLM's models. A name in brackets may be absent.
_JOINED = (
    "q_proj k_proj v_proj b_proj f_a_proj (g_proj)",
    "q_proj k_proj v_proj b_proj forget_gate.f_a_proj (g_proj)",
    "q_proj k_proj (v_proj)",
    "query key value",
    "wq wk wv",
    "q_a_proj kv_a_proj_with_mqa (g_proj)",
    "wq_a wkv_a_with_mqa",
    "q_a_proj kv_proj",
    "wq_a wkv",
    "in_proj_qkv in_proj_z",
    "gate_proj up_proj",
    "w1 w3",
)


@dataclass(frozen=True)
class Stack:
    """Experts that the source holds in one tensor."""

    experts: list[dict[str, Tensor]]  # the matrices of each, under the names of linear layers
    is_transposed: bool  # [experts, in, out]

    def rejoined(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The stack, from other values under those names."""
        matrices = [concatenate([tensors[name] for name in expert]) for expert in self.experts]
        return stack([transpose(each) if self.is_transposed else each for each in matrices])


@dataclass(frozen=True)
class Modules:
    tensors: Mapping[str, Tensor]  # all of them, with a quantised stack of experts taken apart
    joined: Mapping[str, tuple[str, ...]]  # by quantised module: those of its layer in vLLM
    stacks: Mapping[str, Stack]  # those that were taken apart
    uneven: Collection[str]  # modules that stay as they are for their shape alone
    ignore: list[str]  # for the config


def modules_of(checkpoint: Checkpoint, tensors: Mapping[str, Tensor], scheme: Scheme) -> Modules:
    _refuse_transposed(tensors)
    mtp, table = mtp_prefixes(checkpoint.config, tensors), _by_table(checkpoint, tensors)
    own = {
        name: tensor
        for name, tensor in tensors.items()
        if not (name in table.kept or name.startswith(mtp) or _TOWER.search(name))
    }
    stacks = {name: _stack(name, own) for name in own if _is_stack(name, tensors)}
    experts = {
        n: m for each in stacks.values() for expert in each.experts for n, m in expert.items()
    }
    linear = {n.removesuffix(WEIGHT): t for n, t in (own | experts).items() if _is_linear(n, t)}
    groups = _joined(linear)
    uneven = {m for m, group in groups.items() if not _fits(scheme, [linear[n] for n in group])}
    # vLLM has one scheme for all the experts of a layer, whose width must divide too.
    routed = [module for module in linear if _EXPERT.fullmatch(module)]
    if not uneven.isdisjoint(routed):
        uneven.update(routed)
        stacks, experts = {}, {}
    written = {name: tensor for name, tensor in tensors.items() if name not in stacks} | experts
    joined = {module: group for module, group in groups.items() if module not in uneven}
    ignore = set(_ignored(written, joined, mtp))
    ignore.update(_ignored(map(table.renamed, written), set(map(table.renamed, joined)), mtp))
    return Modules(written, joined, stacks, sorted(uneven), sorted(ignore))


def is_routed(module: str) -> bool:
    return _EXPERT.fullmatch(module) is not None


def _by_table(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Linears:
    # What a table says against a config concerns the runtimes that do not read that config.
    with suppress(WeightmillError), redirect_stderr(io.StringIO()):
        if linears := linear_layers(checkpoint, tensors):
            return linears
    return Linears(frozenset(), str)


def _refuse_transposed(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if name.endswith(".c_attn.weight") and tensor.cols == 3 * tensor.rows:
            raise WrongTarget(
                f"{name} is stored inputs first, as by transformers' Conv1D. compressed-tensors "
                "holds only linear layers, and this model has none."
            )


def _is_linear(name: str, tensor: Tensor) -> bool:
    found = _IN_LAYER.fullmatch(name.removesuffix(WEIGHT))
    is_matrix = len(tensor.shape) == 2 and tensor.size > 0 and tensor.dtype in FLOATS
    return bool(name.endswith(WEIGHT) and is_matrix and found and not _STEERING.search(found[1]))


def _is_stack(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Experts with biases have their gate and up interleaved, and load only as a stack."""
    tensor = tensors[name]
    is_plain = len(tensor.shape) == 3 and tensor.dtype in FLOATS and f"{name}_bias" not in tensors
    return is_plain and _STACK.fullmatch(name) is not None


def _stack(name: str, tensors: Mapping[str, Tensor]) -> Stack:
    found = _STACK.fullmatch(name)
    assert found is not None
    fused = tensors.get(name.replace(".down_proj", ".gate_up_proj"))
    down = tensors.get(name.replace(".gate_up_proj", ".down_proj"))
    # No pair of shapes fits both orders of the axes.
    is_transposed = bool(fused and down and fused.shape[1:] == (down.cols, 2 * down.shape[1]))
    roles = ("gate", "up") if found[2] == "gate_up" or found[3] == "in" else ("down",)
    experts = []
    for number, saved in enumerate(unstack(tensors[name])):
        matrix = transpose(saved) if is_transposed else saved
        if matrix.rows % len(roles):
            raise WrongTarget(f"{name} does not hold a gate and an up projection of one size.")
        parts = split(matrix, *[matrix.rows // len(roles)] * len(roles))
        names = (f"{found[1]}.experts.{number}.{role}_proj{WEIGHT}" for role in roles)
        experts.append(dict(zip(names, parts, strict=True)))
    return Stack(experts, is_transposed)


def _joined(modules: Collection[str]) -> dict[str, tuple[str, ...]]:
    joined: dict[str, tuple[str, ...]] = {}
    for names in map(str.split, _JOINED):
        for first in (module for module in modules if module.endswith(f".{names[0]}")):
            members = {first.removesuffix(names[0]) + name.strip("()"): name for name in names}
            group = tuple(module for module in members if module in modules)
            is_whole = all(module in group or "(" in name for module, name in members.items())
            if is_whole and joined.keys().isdisjoint(group):
                joined |= dict.fromkeys(group, group)
    return {module: joined.get(module, (module,)) for module in modules}


def _fits(scheme: Scheme, matrices: list[Tensor]) -> bool:
    """The last rows may be a short block, unless vLLM joins another matrix below them."""
    has_whole_groups = all(matrix.cols % (scheme.group or 1) == 0 for matrix in matrices)
    return has_whole_groups and all(matrix.rows % scheme.height == 0 for matrix in matrices[:-1])


def _ignored(
    tensors: Iterable[str], quantised: Collection[str], mtp: Collection[str]
) -> Iterator[str]:
    """Patterns where they will do, since each runtime puts other names before a layer's."""
    yield "lm_head"  # A tied one has no tensor.
    yield from (f"re:{re.escape(prefix)}.*" for prefix in mtp)
    tails = {f".{_tail(module)}" for module in quantised}
    has_routed = any(map(is_routed, quantised))
    for name in tensors:
        module, tail = name.removesuffix(WEIGHT), _tail(name.removesuffix(WEIGHT))
        if name.startswith(tuple(mtp)) or module in quantised or module.endswith("norm"):
            continue
        if tower := _TOWER.search(name):
            yield rf"re:(.*\.)?{tower[1]}\..*"
        elif not has_routed and (is_routed(module) or _STACK.fullmatch(name)):
            yield r"re:.*\.experts(\..*)?$"
            if tail.endswith("put_linear"):
                yield rf"re:.*\.{re.escape(tail)}$"
        elif name.endswith(WEIGHT):
            is_own = tail and not any(each.endswith(f".{tail}") for each in tails)
            yield rf"re:.*\.{re.escape(tail)}$" if is_own else module


def _tail(module: str) -> str:
    """What follows the layer's number, or nothing outside the layers."""
    found = _IN_LAYER.fullmatch(module)
    return found[1] if found else ""
