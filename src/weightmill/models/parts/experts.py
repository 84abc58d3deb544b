"""Mixtures of experts: how tokens are routed, and the experts in each spelling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from weightmill.models.decoder.model import Experts
from weightmill.models.parts.stack import feed_forward
from weightmill.models.reading.config import Config
from weightmill.models.reading.fields import MOST_EXPERTS, MOST_LAYERS
from weightmill.models.reading.rows import Weight
from weightmill.models.reading.weights import Weights
from weightmill.sources.checkpoints.packings.fp4 import ggml_blocks
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_cols, slice_rows, transpose, unstack

COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# A matrix's own names, and those of a stack that may hold it beside another.
GATE = (("gate_proj", "w1"), ("experts.gate_up_proj", "input_linear"))
UP = (("up_proj", "w3"), GATE[1])
DOWN = (("down_proj", "w2"), ("output_linear",))


@dataclass(frozen=True, kw_only=True)
class Routing(Experts):
    sigmoid: bool  # scores each expert alone, and chooses with a bias; otherwise a softmax
    scale: float  # of the chosen experts' weights
    groups: int = 1
    groups_used: int = 1


def read_experts(c: Config, width: int, *, dense: int = 0, d_shared: int = 0) -> Experts:
    """Those of every layer after the first `dense`, with weights that sum to 1."""
    usual = next((key for key in COUNTS if key in c.table.defaults), COUNTS[0])
    count = c.fields.spelled(*(key for key in COUNTS if key != usual), usual)
    return Experts(
        count=c.fields.size(count, most=MOST_EXPERTS),
        top_k=c.fields.size("num_experts_per_tok", most=MOST_EXPERTS),
        d_expert=width,
        mask=tuple(layer >= dense for layer in range(c.n_layer)),
        renormalise=True,
        d_shared=d_shared,
    )


def read_routing(c: Config, *, sigmoid: bool) -> Routing:
    """DeepSeek's: leading dense layers, shared experts, and a scale."""
    width = c.fields.size("moe_intermediate_size")
    experts = read_experts(
        c,
        width,
        dense=c.fields.size("first_k_dense_replace", least=0, most=MOST_LAYERS),
        d_shared=width * c.fields.size("n_shared_experts", 0, least=0, most=MOST_EXPERTS),
    )
    experts = replace(experts, renormalise=c.fields.flag("norm_topk_prob", False))
    return Routing(**vars(experts), sigmoid=sigmoid, scale=c.fields.number("routed_scaling_factor"))


def with_groups(c: Config, routing: Routing) -> Routing:
    """Experts are chosen only from the best topk_group of n_group groups."""
    groups, used = (c.fields.size(key, 1, most=MOST_EXPERTS) for key in ("n_group", "topk_group"))
    c.fields.require(
        used <= groups and routing.count % groups == 0,
        f"{routing.count} experts cannot form {groups} groups of which {used} are used",
    )
    c.fields.require(
        routing.top_k <= routing.count // groups * used,
        f"{used} of {groups} groups hold fewer than the {routing.top_k} experts that a token uses",
    )
    if used == groups or groups == routing.count:
        return routing
    return replace(routing, groups=groups, groups_used=used)


def sigmoid_routing(c: Config) -> Routing:
    """The entry for DeepSeek-V3's, which ranks a group by the sum of its two best scores."""
    return with_groups(c, read_routing(c, sigmoid=True))


def with_listed_layers(c: Config, routing: Routing) -> Routing:
    """mlp_layer_types, if it is given, says which layers have experts."""
    names = ("dense", "sparse")
    kinds = c.fields.choices("mlp_layer_types", names, [names[each] for each in routing.mask])
    return replace(routing, mask=tuple(kind == "sparse" for kind in kinds))


def is_sparse(c: Config, number: int) -> bool:
    """An MTP layer is like the last."""
    return bool(c.experts and c.experts.mask[min(number, c.n_layer - 1)])


def router(c: Config, module: str | tuple[str, ...], *, bias: bool = False) -> Weight:
    return Weight(module, (c.experts.count, c.d_model), "ffn_gate_inp", bias=bias, f32=True)


def choice_bias(c: Config, parameter: str | tuple[str, ...], *, when: object = True) -> Weight:
    return Weight(parameter, (c.experts.count,), "exp_probs_b", when=when, ending=".bias")


def routed(c: Config, *blocks: str) -> list[Weight]:
    """The gate, up and down matrices of the experts under a block, which may have spellings."""
    return [
        matrix(c, blocks, "gate", *GATE),
        matrix(c, blocks, "up", *UP),
        matrix(c, blocks, "down", *DOWN),
    ]


def matrix(
    c: Config, blocks: tuple[str, ...], kind: str, own: tuple[str, ...], fused: tuple[str, ...] = ()
) -> Weight:
    """One matrix of each expert: saved apart, stacked, or fused with the other of gate and up."""
    shape = (c.experts.d_expert, c.d_model)[:: -1 if kind == "down" else 1]
    return Weight(
        tuple(f"{block}.experts.{kind}_proj".lstrip(".") for block in blocks),
        (c.experts.count, *shape),
        f"ffn_{kind}_exps",
        read=partial(_read, kind, own, fused),
        stacked=True,
    )


def keeping_mxfp4(row: Weight) -> Weight:
    """A row of `routed` whose matrices stay as they are, if all were saved in MXFP4."""

    def read(saved: Weights, placed: Weight) -> Sequence[Tensor]:
        matrices = row.read(saved, placed) if row.read else ()
        blocks = list(filter(None, map(ggml_blocks, matrices)))
        return blocks if len(blocks) == len(matrices) else matrices

    return replace(row, read=read)


def mixture(c: Config, number: int) -> list[Weight]:
    """DeepSeek's feed-forward layer: dense, or routed experts beside shared ones."""
    if not is_sparse(c, number):
        return feed_forward(c)
    shared = feed_forward(c, "mlp.shared_experts", c.experts.d_shared, "_shexp")
    return [
        router(c, "mlp.gate"),
        choice_bias(c, "mlp.gate.e_score_correction_bias", when=c.experts.sigmoid),
        *routed(c, "mlp"),
        *(shared if c.experts.d_shared else ()),
    ]


def _read(
    kind: str, own: tuple[str, ...], fused: tuple[str, ...], saved: Weights, row: Weight
) -> list[Tensor]:
    count, rows, cols = row.shape
    blocks = [module.removesuffix(f"experts.{kind}_proj") for module in row.modules]
    stacks = (*fused, *(f"experts.{name}" for name in own))
    # transformers keeps stacked experts as bare parameters.
    whole = {b + s + end: (b, s) for b in blocks for s in stacks for end in (".weight", "")}
    if (name := next(filter(saved.has, whole), None)) is None:
        apart = [f"{block}experts.{{}}.{each}.weight" for block in blocks for each in own]
        # Each stack is named too, so that a message can spell it as the other layers do.
        return [
            saved.take([*(each.format(expert) for each in apart), *whole], rows, cols)
            for expert in range(count)
        ]
    block, stack = whole[name]
    is_half = kind != "down" and stack in fused
    outputs, first = rows * (1 + is_half), rows * (is_half and kind == "up")
    if _is_transposed(saved, block):
        matrices = unstack(saved.take(name, count, cols, outputs))
        return [transpose(slice_cols(each, first, first + rows)) for each in matrices]
    tensor, starts = saved.take(name, count, outputs, cols), range(first, count * outputs, outputs)
    return [slice_rows(tensor, start, start + rows) for start in starts]


def _is_transposed(saved: Weights, block: str) -> bool:
    """Some are stacked [experts, in, out]. No pair of shapes fits both orders."""
    gate_up, down = (saved.peek(f"{block}experts.{name}") for name in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None or len(down.shape) != 3:
        return False
    count, width, d_model = down.shape
    return gate_up.shape == (count, d_model, 2 * width)
