"""DeepSeek-V3.2: V3 with sparse attention."""

from dataclasses import replace

from weightmill.models import deepseek_v3
from weightmill.models.parts import indexer, latent
from weightmill.models.parts.experts import Routing, sigmoid_routing, with_listed_layers
from weightmill.models.parts.stack import numbered_mtp_layers
from weightmill.models.reading.config import Config, size
from weightmill.models.reading.family import Limits, Rows, Values

ATTENTION = ("indexed_attention", "deepseek_sparse_attention")  # two names for one kind


def index_head_dim(c: Config) -> int:
    width = c.fields.size("index_head_dim")
    c.fields.require(c.head_dim <= width, f"{c.head_dim} of an indexer's {width} values rotate")
    return width


def indexed(c: Config) -> tuple[bool, ...]:
    """Whether each layer has an indexer."""
    kinds = c.fields.choices("layer_types", ATTENTION, ATTENTION[:1] * c.n_layer)
    return (True,) * len(kinds)


def experts(c: Config) -> Routing:
    return with_listed_layers(c, sigmoid_routing(c))


def layer(c: Config, number: int) -> Rows:
    yield from deepseek_v3.layer(c, number)
    yield from indexer.indexer(c)


def fields(c: Config) -> Values:
    return {**latent.fields(c), **indexer.fields(c)}


def limits(c: Config) -> Limits:
    return {**deepseek_v3.unshared(c), **indexer.limits(c)}


GRAPH = replace(deepseek_v3.GRAPH, name="deepseek32", fields=fields, newer=True, limits=limits)
PORT = replace(deepseek_v3.PORT, config=deepseek_v3.listed_config)
FAMILY = deepseek_v3.FAMILY.but(
    "DeepSeek-V3.2",
    defaults={**indexer.DEFAULTS, "max_position_embeddings": 163840},
    config={
        "q_rank": size("q_lora_rank"),
        "index_head_dim": index_head_dim,
        "experts": experts,
        "indexed": indexed,
        "interleaved": True,
        "mtp_layers": numbered_mtp_layers,
    },
    fixed={"rope_interleave": True, "indexer_rope_interleave": False, "mlp_bias": False},
    layer=layer,
    gguf=GRAPH,
    mlx=PORT,
)
