"""The two ends of a model, its norms and feed-forward layers, and its layers in turn."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, takewhile

from weightmill.models.heads.ranking import choice
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Rows
from weightmill.models.reading.rows import Weight, within
from weightmill.tensors.recipes.views import slice_rows

GATED = ("gate_proj", "up_proj", "down_proj")


def embedding(c: Config) -> Weight:
    return Weight(c.table.embedding, (c.vocab_size, c.d_model), "token_embd")


def head(c: Config) -> Weight:
    """A tied one is the embedding again, for the runtimes that need it twice."""
    return Weight(c.table.embedding if c.tied else c.table.head, embedding(c).shape, "output")


def positions(c: Config, module: str, first: int = 0) -> Weight:
    """Learned ones, of which a GGUF file holds those in its context."""
    return Weight(
        module,
        (first + c.max_seq_len, c.d_model),
        "position_embd",
        step=lambda table: slice_rows(table, first, first + c.context),
        f32=True,
    )


def norm(c: Config, module: str, name: str = "", *, when: object = True) -> Weight:
    is_biased = c.norm == "layer"
    return Weight(module, (c.d_model,), name, when=when, bias=is_biased, plus_one=c.plus_one)


def feed_forward(
    c: Config, block: str = "mlp", width: int = 0, ending: str = "", names: tuple[str, ...] = GATED
) -> list[Weight]:
    """A gated layer, with `c.biases`. `ending` is "_shexp" for a shared expert."""
    (gate, up, down), shape = names, (width or c.d_ff, c.d_model)
    row = partial(Weight, bias="ffn.w1" in c.biases and not ending)
    return [
        row(f"{block}.{gate}", shape, f"ffn_gate{ending}"),
        row(f"{block}.{up}", shape, f"ffn_up{ending}"),
        row(f"{block}.{down}", shape[::-1], f"ffn_down{ending}"),
    ]


def layers(c: Config, saved: str = "layers") -> Iterator[Weight]:
    for number in range(c.n_layer):
        yield from within(f"blk.{number}.", f"{saved}.{number}.", c.table.layer(c, number))


def decoder(c: Config) -> Rows:
    yield embedding(c)
    yield from layers(c)
    yield norm(c, "norm", "output_norm")
    yield head(c)
    yield from choice(c)


def head_first(c: Config, final: str = "norm", name: str = "output_norm") -> Rows:
    """The same in another order, with the MTP layers that are numbered after the last."""
    yield from (embedding(c), head(c))
    yield from layers(c)
    for number in range(c.n_layer, c.n_layer + c.mtp_layers):
        rows = (*c.table.layer(c, number), *_mtp(c, f"layers.{number}."))
        yield from within(f"blk.{number}.", f"layers.{number}.", rows)
    yield norm(c, final, name)


def numbered_mtp_layers(c: Config) -> int:
    """The entry `mtp_layers` for a graph that has a place for those of `head_first`."""
    present = takewhile(lambda n: c.saved.has(f"layers.{n}.eh_proj.weight"), count(c.n_layer))
    return len(list(present))


def _mtp(c: Config, start: str) -> Iterator[Weight]:
    yield Weight("eh_proj", (c.d_model, 2 * c.d_model), "nextn.eh_proj")
    yield from (norm(c, "enorm", "nextn.enorm"), norm(c, "hnorm", "nextn.hnorm"))
    for module, like in (
        ("embed_tokens", embedding(c)),
        ("shared_head.head", embedding(c)),
        ("shared_head.norm", norm(c, "")),
    ):
        name, is_saved = f"nextn.{module.replace('.', '_')}", c.saved.has(f"{start}{module}.weight")
        yield replace(like, module=module, name=name, when=is_saved)
