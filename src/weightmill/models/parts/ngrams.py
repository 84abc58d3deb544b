"""Qwen4-Exp's n-gram embedding: hashes of the last tokens pick rows of one huge table."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, takewhile

from gguf import GGUFValue, GGUFValueType

from weightmill.errors import WeightmillError
from weightmill.models.parts.recurrent import convolution
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Limits, Rows, Values
from weightmill.models.reading.rows import Weight
from weightmill.models.reading.weights import Weights
from weightmill.sources.hub.headers import small_values
from weightmill.tensors.recipes.tensor import Tensor

# llama.cpp's limits. It numbers the rows with int32.
LONGEST, MOST_HEADS, MOST_ROWS = 8, 64, (1 << 31) - 1


@dataclass(frozen=True)
class Ngrams:
    layers: tuple[int, ...]  # from 0
    length: int  # of the longest. There are heads for each length from 2.
    heads_each: int
    width: int  # of all heads
    least_rows: int  # of a head
    rows_multiple: int  # of the table
    d_conv: int
    end: int  # the token at which n-grams start anew

    @property
    def heads(self) -> int:
        return (self.length - 1) * self.heads_each

    @property
    def module(self) -> str:
        return f"layers.{self.layers[0]}.ple.ple_embedding"

    @property
    def rows(self) -> int:
        """The heads take the primes in turn, so that their hashes differ."""
        numbers = count(max(self.least_rows, 2))
        primes = (n for n in numbers if all(n % k for k in range(2, math.isqrt(n) + 1)))
        used = sum(islice(primes, self.heads))
        return used + -used % self.rows_multiple


def read_ngrams(c: Config) -> Ngrams | None:
    fields = c.fields
    layers = sorted(set(fields.whole_numbers("ple_layer_ids", most=c.n_layer)))
    ends = fields.get("eos_token_id")
    end = ends[0] if isinstance(ends, list) and ends else ends  # as in transformers
    found = Ngrams(
        layers=tuple(number - 1 for number in layers),
        length=fields.size("ngram_size", least=2),
        heads_each=fields.size("heads_per_ngram"),
        width=fields.size("ple_embed_dim", c.d_model),
        least_rows=fields.size("ngram_vocab_size_base", most=MOST_ROWS),
        rows_multiple=fields.size("make_ngram_vocab_size_divisible_by"),
        d_conv=fields.size("ple_conv_kernel_size"),
        end=end,
    )
    if not layers:
        return None
    if type(end) is not int or not 0 <= end < c.vocab_size:
        fields.refuse("eos_token_id", "a token's id, at which n-grams start anew")
    fields.require(
        all(layer >= 0 and not c.attends[layer] for layer in found.layers),
        "ple_layer_ids must number layers of linear attention, from 1",
    )
    fields.require(
        found.heads and found.width % found.heads == 0,
        f"ple_embed_dim does not divide among {found.heads} n-gram heads",
    )
    if found.length > LONGEST or found.heads > MOST_HEADS:
        fields.unsupported(f"n-grams may have at most {LONGEST} tokens and {MOST_HEADS} heads.")
    return found


def table(n: Ngrams) -> Rows:
    shape = (n.rows, n.width // n.heads)
    yield Weight(f"{n.module}.ngram_embedding", shape, "per_layer_token_embd", read=_shards)
    yield from _hash(n)


def _hash(n: Ngrams) -> list[Weight]:
    """Its constants, which fields hold. transformers too takes them as they were saved."""
    row = partial(Weight, bare=True, read=_whole_numbers, in_file=False)
    return [
        row(f"{n.module}.layer_multipliers", (n.length,), "ple.layer_multipliers"),
        row(f"{n.module}.ngram_heads_offsets", (n.heads,), "ple.head_offsets"),
        row(f"{n.module}.ngram_heads_vocab_sizes", (n.heads,), "ple.head_vocab_sizes"),
    ]


def _whole_numbers(saved: Weights, row: Weight) -> list[Tensor]:
    return [saved.take(row.modules, *row.shape, dtype="I64")]


def _shards(saved: Weights, row: Weight) -> list[Tensor]:
    """The table is saved whole, or in numbered runs of rows."""
    (module,), (rows, width) = row.modules, row.shape
    name = f"{module}.shard_{{}}.weight".format
    heights = [each.rows for each in takewhile(bool, map(saved.peek, map(name, count()))) if each]
    if not heights:
        return [saved.take(f"{module}.weight", rows, width)]
    if sum(heights) == rows:
        return [saved.take(name(number), height, width) for number, height in enumerate(heights)]
    # These name what is missing or unfit, if the runs are equal.
    height = max(heights[0], 1)
    starts = enumerate(range(0, rows, height))
    return [saved.take(name(number), min(height, rows - top), width) for number, top in starts]


def injection(c: Config, n: Ngrams) -> Rows:
    """What adds the embedding to each stream, to be put `within` its module."""
    yield Weight("key_proj", (c.d_streams, n.width), "ple_key")
    yield Weight("value_proj", (c.d_model, n.width), "ple_value")
    for kind in ("key", "query", "conv"):
        yield Weight(f"norm_{kind}", (c.d_streams,), f"ple_norm_{kind}", plus_one=True)
    yield convolution("conv1d", c.d_streams, n.d_conv, "ple_conv1d")


def fields(c: Config, n: Ngrams) -> Values:
    constants = {row.name: _values(c.saved, row) for row in _hash(n)}
    multipliers, offsets, sizes = constants.values()
    ends = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
    # A product that overflows is negative in transformers, and not in llama.cpp.
    overflows = max(multipliers) * (c.vocab_size - 1) >= 1 << 63
    if min(*multipliers, *offsets) < 0 or min(sizes) < 1 or max(ends) > n.rows or overflows:
        raise WeightmillError(
            f"The hash that {c.saved.checkpoint.label} saves in {n.module} does not fit its table "
            f"of {n.rows} rows and its {c.vocab_size} tokens. Check that config.json belongs to "
            "these weights."
        )
    image = c.saved.checkpoint.config.get("image_token_id")
    return {
        "embedding_length_per_layer_input": n.width // n.heads,
        "ple.layers": list(n.layers),
        "ple.ngram_size": n.length,
        "ple.heads_per_ngram": n.heads_each,
        "ple.conv_kernel": n.d_conv,
        "ple.eos_token_id": n.end,
        "ple.image_token_id": image if type(image) is int and 0 <= image < c.vocab_size else None,
        **{key: _unsigned(values) for key, values in constants.items()},
    }


def _values(saved: Weights, row: Weight) -> list[int]:
    (tensor,) = _whole_numbers(saved, row)
    if type(tensor) is Tensor:  # Its absence is reported with the other tensors.
        return [1] * tensor.size
    return list(small_values(saved.checkpoint, tensor).tolist())


def _unsigned(values: list[int]) -> GGUFValue:
    return GGUFValue(values, GGUFValueType.ARRAY, GGUFValueType.UINT64)


def limits(c: Config, n: Ngrams) -> Limits:
    return {
        "n-gram embeddings in several layers": len(n.layers) > 1,
        "a ple_embed_dim other than hidden_size": n.width != c.d_model,
        "a ple_conv_kernel_size of 1": n.d_conv == 1,
        f"over {MOST_ROWS} rows of n-grams": n.rows > MOST_ROWS,
    }
