"""The native model of ParlzMAI, which is the one that version 1 of .pap holds."""

from weightmill.models import llama
from weightmill.models.decoder.model import Experts
from weightmill.models.parts.experts import is_sparse, matrix, router
from weightmill.models.parts.stack import embedding, head, layers, norm, positions
from weightmill.models.reading.config import Config, number, size, vocabulary_rows
from weightmill.models.reading.family import Family, Rows
from weightmill.models.reading.fields import MOST_EXPERTS, MOST_LAYERS, MOST_POSITIONS
from weightmill.models.reading.rows import Weight


def experts(c: Config) -> Experts | None:
    """Kept even if no layer uses them, because a version 1 header records their sizes."""
    count = c.fields.size("moe_n_experts", least=0, most=MOST_EXPERTS)
    top_k = c.fields.size("moe_top_k", least=0, most=MOST_EXPERTS)
    d_expert, mask = c.fields.size("d_expert", least=0), (0,) * c.n_layer
    if count or c.fields.get("moe_mask"):
        mask = c.fields.whole_numbers("moe_mask", most=1, count=c.n_layer)
    if not (count or top_k or d_expert or any(mask)):
        return None
    return Experts(count, top_k, d_expert, tuple(map(bool, mask)), renormalise=False)


def layer(c: Config, number: int) -> Rows:
    d = c.d_model
    yield norm(c, "ln1", "attn_norm")
    yield from (Weight(f"attn.w{letter}", (d, d), f"attn_{letter}") for letter in "qkv")
    yield Weight("attn.wo", (d, d), "attn_output")
    yield norm(c, "ln2", "ffn_norm")
    if is_sparse(c, number):
        yield router(c, "moe.router")
        yield from (matrix(c, ("moe",), "up", ("w1",)), matrix(c, ("moe",), "down", ("w2",)))
    else:
        yield Weight("ffn.0", (c.d_ff, d), "ffn_up")
        yield Weight("ffn.2", (d, c.d_ff), "ffn_down")


def tensors(c: Config) -> Rows:
    yield from (embedding(c), positions(c, "wpe"))
    yield from layers(c, "blocks")
    yield from (norm(c, "ln_f", "output_norm"), head(c))


FAMILY = Family(
    "Parlz GPT+MoE",
    defaults={"rmsnorm_eps": 1e-5, "moe_n_experts": 0, "moe_top_k": 0, "d_expert": 0},
    config={
        **llama.PLAIN_HEADS,
        "vocab_size": vocabulary_rows,
        "n_layer": size("n_layer", most=MOST_LAYERS),
        "d_model": size("d_model"),
        "n_head": size("n_head"),
        "d_ff": size("d_ff", least=0),
        "max_seq_len": size("max_seq_len", most=MOST_POSITIONS),
        "norm_eps": number("rmsnorm_eps", zero=True),
        "activation": "gelu_tanh",
        "gated": False,
        "tied": lambda c: c.fields.flag("tie_weights", c.fields.flag("tie_word_embeddings")),
        "rope": None,
        "experts": experts,
        "causal": llama.BASE.config["causal"],
    },
    tensors=tensors,
    layer=layer,
    embedding="wte",
    ignored=(),
    tasks=("generate",),
    view=True,
)
