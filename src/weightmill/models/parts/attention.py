"""Attention: its biases, windows and rotary positions in a config, and its tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from weightmill.models.decoder.anatomy import ATTENTION
from weightmill.models.decoder.model import Rope
from weightmill.models.decoder.rope import read_rope
from weightmill.models.reading.config import Config, scaling
from weightmill.models.reading.fields import MOST_POSITIONS, MOST_WIDTH
from weightmill.models.reading.rows import Step, Weight
from weightmill.tensors.recipes.views import permutation, take

QKV_BIASES = ("attn.wk", "attn.wq", "attn.wv")
KINDS = ("full_attention", "sliding_attention")
ORIGINAL = "original_max_position_embeddings"


def attention_biases(c: Config) -> tuple[str, ...]:
    return ATTENTION if c.fields.flag("attention_bias") else ()


def rope(**options: Any) -> Callable[[Config], Rope]:
    """The entry for rotary positions, with the options of `read_rope`."""
    return lambda c: read_rope(c.fields, c.max_seq_len, **options)


def window_rope(theta: str | float) -> Callable[[Config], Rope | None]:
    """The entry for those of the layers with a window, if there are any."""

    def read(c: Config) -> Rope | None:
        found = rope(layer_type="sliding_attention", theta=theta)(c)
        return found if any(c.sliding_windows) else None

    return read


def sections(*usual: int) -> Callable[[Config], tuple[int, ...]]:
    """The entry for how many rotary pairs follow time, height and width."""

    def read(c: Config) -> tuple[int, ...]:
        scaling(c).known("mrope_interleaved")  # transformers goes by the model's class
        if not scaling(c).given("mrope_section"):
            return usual
        return scaling(c).whole_numbers("mrope_section", most=MOST_WIDTH, count=3)

    return read


def window(c: Config) -> int:
    return c.fields.size("sliding_window", 0, least=0, most=MOST_POSITIONS)


def slides(c: Config, usual: Callable[[int], object]) -> tuple[bool, ...]:
    """Whether each layer has the window: by layer_types, or else by `usual` of its number."""
    kinds = [KINDS[bool(usual(number))] for number in range(c.n_layer)]
    return tuple(kind == KINDS[1] for kind in c.fields.choices("layer_types", KINDS, kinds))


def windows(c: Config, usual: Callable[[int], object], size: int | None = None) -> tuple[int, ...]:
    """For the entry `sliding_windows`."""
    size = window(c) if size is None else size
    return tuple(size * each for each in slides(c, usual))


def layer_types(sliding: Sequence[int]) -> list[str]:
    return [KINDS[bool(each)] for each in sliding]


def mlx_scaling(c: Config) -> dict[str, Any]:
    """The source's rotary parameters, with those that transformers infers and mlx-lm does not."""
    newer, scaled = c.fields.get("rope_parameters", {}), c.rope
    section = c.fields.get("rope_scaling") or newer.get("full_attention", newer)
    if scaled.scaling in ("none", "linear"):
        return dict(section)
    whole = {key: value for key, value in section.items() if value is not None}
    if scaled.scaling == "longrope":
        return whole if "type" in whole else whole | {ORIGINAL: scaled.original_max_seq_len}
    whole |= {"factor": scaled.factor, ORIGINAL: scaled.original_max_seq_len}
    if scaled.scaling == "yarn" and scaled.factor > 1:
        # mlx-lm has no attention_factor. It takes the ratio of two magnitudes.
        unit = 0.1 * math.log(scaled.factor)
        needed = (scaled.attention_factor * (1 + unit * whole.get("mscale_all_dim", 0)) - 1) / unit
        if not math.isclose(needed, whole.get("mscale", 1), abs_tol=1e-6):
            whole["mscale"] = round(needed, 7)
    return whole


def projections(c: Config, block: str = "self_attn", *, gated: bool = False) -> list[Weight]:
    """Q, K and V. A gated query is twice as wide."""
    heads = {"q": c.n_head * (1 + gated), "k": c.n_kv_head, "v": c.n_kv_head}
    return [
        Weight(
            f"{block}.{letter}_proj",
            (count * c.head_dim, c.d_model),
            f"attn_{letter}",
            bias=f"attn.w{letter}" in c.biases,
        )
        for letter, count in heads.items()
    ]


def head_norms(c: Config, module: str = "self_attn.{}_norm") -> list[Weight]:
    """Those of Q and K, in a model with `qk_norm`."""
    heads = (c.n_head, c.n_kv_head) if c.qk_norm_across_heads else (1, 1)
    return [
        Weight(
            module.format(letter),
            (count * c.head_dim,),
            f"attn_{letter}_norm",
            when=c.qk_norm,
            plus_one=c.plus_one,
        )
        for letter, count in zip("qk", heads, strict=True)
    ]


def output(c: Config, module: str = "self_attn.o_proj") -> Weight:
    shape = (c.d_model, c.n_head * c.head_dim)
    return Weight(module, shape, "attn_output", bias="attn.wo" in c.biases)


def attention(c: Config) -> list[Weight]:
    return [*projections(c), *head_norms(c), output(c)]


def regrouped(shape: Sequence[int], axes: Sequence[int]) -> Step:
    """The step that views a matrix's rows as `shape`, and transposes that."""
    return lambda tensor: take(tensor, permutation(shape, axes))
