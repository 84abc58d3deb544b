"""Weights that a trainer or MLX holds in another arrangement, put back into transformers'."""

import re
from collections.abc import Mapping, Sequence

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.reparametrised import masked, with_lengths
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import (
    concatenate,
    permutation,
    reshape,
    stack,
    take,
    transpose,
    unstack,
)

Tensors = dict[str, Tensor]

# unsloth's Linear for each expert, where transformers has one stack that is stored (in, out).
LISTED = re.compile(r"(?P<stack>.+\.experts\.\w+_proj)s\.(?P<expert>\d{1,6})(?P<ending>\.\w+)?")
_SWITCH = re.compile(r"(.+\.)(?:switch_mlp|experts\.switch_glu|(experts))\.gate_proj\.weight")
_PARAMETRISED = ".parametrizations."
_MARKS = (
    *("_projs.", ".router.linear.", "switch_", ".experts.gate_proj.", ".embed_q."),
    *(_PARAMETRISED, "_orig\n", ".weight_v\n"),
)


def rearranged(saved: Mapping[str, Tensor], has_code: bool) -> Tensors:
    """A model with code of its own may be meant to keep its parametrisations."""
    tensors, names = dict(saved), "\n".join(saved) + "\n"
    if not any(mark in names for mark in _MARKS):
        return tensors
    if not has_code:
        _fold_parametrisations(tensors)
    _stack_listed(tensors)
    for name in list(tensors):
        if ".router.linear." in name:
            tensors[name.replace(".router.linear.", ".router.")] = tensors.pop(name)
        elif (found := _SWITCH.fullmatch(name)) and len(tensors[name].shape) == 3:
            _fuse(tensors, name.removesuffix("gate_proj.weight"), found[1], bool(found[2]))
        elif name.endswith(".embed_q.weight"):
            _join_latent(tensors, name.removesuffix("embed_q.weight"))
    return dict(sorted(tensors.items()))


def _fold_parametrisations(tensors: Tensors) -> None:
    """Those of torch whose function shows in their tensors: pruning, and a matrix's weight norm."""
    for name in list(tensors):
        module, found, rest = name.partition(_PARAMETRISED)
        parameter, _, part = rest.partition(".")
        if found and part == "original1":
            _fold_norm(tensors, f"{module}.{parameter}", f"{name[:-1]}0", name)
        elif name.endswith(".weight_v"):
            _fold_norm(tensors, name.removesuffix("_v"), f"{name[:-1]}g", name)
        elif name.endswith(("weight_orig", "bias_orig")) or part == "original":
            plain = name.removesuffix("_orig")
            values, mask = tensors[name], tensors.get(f"{plain}_mask")
            if mask is None or mask.shape != values.shape or values.dtype not in FLOATS:
                raise WeightmillError(
                    f"{name} is the input of a parametrisation, and a checkpoint does not say "
                    "what that computes from it. Remove it before saving, as with "
                    "torch.nn.utils.parametrize.remove_parametrizations()."
                )
            tensors[plain] = masked(tensors.pop(name), tensors.pop(f"{plain}_mask"))


def _fold_norm(tensors: Tensors, name: str, lengths: str, directions: str) -> None:
    """Convolutions keep theirs, which transformers' audio models have by design."""
    shape = tensors[directions].shape
    if len(shape) == 2 and lengths in tensors and tensors[lengths].shape == (shape[0], 1):
        tensors[name] = with_lengths(tensors.pop(directions), tensors.pop(lengths))


def _stack_listed(tensors: Tensors) -> None:
    lists: dict[str, dict[int, Tensor]] = {}
    for found in filter(None, map(LISTED.fullmatch, list(tensors))):
        if found["ending"] in (".weight", ".bias"):
            name = found["stack"] + "_bias" * (found["ending"] == ".bias")
            lists.setdefault(name, {})[int(found["expert"])] = tensors.pop(found[0])
    for name, experts in lists.items():
        if sorted(experts) != list(range(len(experts))):
            raise WeightmillError(f"An expert of {name} is missing. Get a complete copy.")
        each = _alike([experts[number] for number in range(len(experts))])
        tensors[name] = stack(each if name.endswith("_bias") else list(map(transpose, each)))


def _fuse(tensors: Tensors, module: str, block: str, is_in_out: bool) -> None:
    """MLX has a stack for each projection. Where they have biases, gate and up take turns."""
    names = [f"{module}{each}_proj.weight" for each in ("gate", "up", "down")]
    if not all(name in tensors for name in names):
        return
    gate, up, down = map(tensors.pop, names)
    pairs = [concatenate(pair) for pair in zip(*map(unstack, _alike([gate, up])), strict=True)]
    fused = f"{block}experts.gate_up_proj"
    biases = [name.removesuffix("weight") + "bias" for name in names]
    if not (is_in_out and all(name in tensors for name in biases)):
        tensors |= {fused: stack(pairs), f"{block}experts.down_proj": down}
        return
    count, height = gate.shape[:2]
    turns = permutation((2, height), (1, 0))
    tensors[fused] = stack([transpose(take(pair, turns)) for pair in pairs])
    tensors[f"{block}experts.down_proj"] = stack([transpose(each) for each in unstack(down)])
    *halves, tensors[f"{block}experts.down_proj_bias"] = map(tensors.pop, biases)
    both = concatenate([reshape(half, (1, half.size)) for half in _alike(halves)])
    tensors[f"{fused}_bias"] = reshape(transpose(both), (count, 2 * halves[0].size // count))


def _join_latent(tensors: Tensors, attention: str) -> None:
    """MLX cuts each head of kv_b_proj in two, and transposes the half that gives the keys."""
    names = (f"{attention}embed_q.weight", f"{attention}unembed_out.weight")
    keys, values = map(tensors.get, names)
    if keys and values and len(keys.shape) == 3 and keys.shape[:2] == values.shape[::2]:
        heads = zip(map(transpose, unstack(keys)), unstack(values), strict=True)
        tensors[f"{attention}kv_b_proj.weight"] = concatenate([t for head in heads for t in head])
        del tensors[names[0]], tensors[names[1]]


def _alike(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    for tensor in tensors:
        if tensor.shape != tensors[0].shape:
            raise WeightmillError(
                f"{tensor.name} is {list(tensor.shape)}, and {tensors[0].name} is "
                f"{list(tensors[0].shape)}. They must have one shape: use another copy."
            )
    return tensors
