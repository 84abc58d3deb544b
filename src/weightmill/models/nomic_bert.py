"""Nomic BERT: an encoder with rotary positions and SwiGLU, under either set of names."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from weightmill.models import bert, llama
from weightmill.models.gguf.fields import rotary
from weightmill.models.parts.attention import rope
from weightmill.models.parts.stack import embedding, layers, norm
from weightmill.models.reading.config import Config, number, size
from weightmill.models.reading.family import Graph, Rows
from weightmill.models.reading.fields import MOST_LAYERS, MOST_POSITIONS
from weightmill.models.reading.rows import Weight, unused
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import split

# transformers' names for the makers'.
RENAMES = {
    "encoder.layers": "layers",
    "emb_ln": "embeddings.LayerNorm",
    "attn.out_proj": "self_attn.o_proj",
    "mlp.fc11": "mlp.up_proj",
    "mlp.fc12": "mlp.gate_proj",
    "mlp.fc2": "mlp.down_proj",
    "norm1": "post_attention_layernorm",
    "norm2": "post_mlp_layernorm",
}
APART = tuple(f"self_attn.{letter}_proj" for letter in "qkv")


def as_trained(name: str, tensor: Tensor, adapted: Collection[str]) -> Mapping[str, Tensor]:
    """Under transformers' names, for an adapter that has them."""
    if any("encoder.layers" in each for each in adapted):
        return {name: tensor}
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    if ".attn.Wqkv." not in name or tensor.shape[0] % 3:
        return {name: tensor}
    thirds = zip(APART, split(tensor, *[tensor.shape[0] // 3] * 3), strict=True)
    return {name.replace("attn.Wqkv", module): third for module, third in thirds}


def named(c: Config, row: Weight) -> Weight:
    return replace(row, module=RENAMES[row.modules[0]]) if c.is_renamed else row


def layer(c: Config, number: int) -> Rows:
    d = c.d_model
    yield Weight("attn.Wqkv", (3 * d, d), "attn_qkv", when=not c.is_renamed)
    yield from (Weight(module, (d, d), "attn_qkv", when=c.is_renamed) for module in APART)
    yield named(c, Weight("attn.out_proj", (d, d), "attn_output"))
    yield named(c, norm(c, "norm1", "attn_output_norm"))
    yield named(c, Weight("mlp.fc12", (c.d_ff, d), "ffn_gate"))
    yield named(c, Weight("mlp.fc11", (c.d_ff, d), "ffn_up"))
    yield named(c, Weight("mlp.fc2", (d, c.d_ff), "ffn_down"))
    yield named(c, norm(c, "norm2", "layer_output_norm"))


def tensors(c: Config) -> Rows:
    types = (c.type_vocab_size, c.d_model)
    yield embedding(c)
    yield Weight("embeddings.token_type_embeddings", types, "token_types", f32=True)
    yield named(c, norm(c, "emb_ln", "token_embd_norm"))
    yield from layers(c, "layers" if c.is_renamed else "encoder.layers")
    yield unused("cls.", "pooler.", "classifier.")


FAMILY = bert.FAMILY.but(
    "Nomic BERT",
    defaults={
        "vocab_size": 30528,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_theta": 1000.0,
    },
    config={
        "is_renamed": lambda c: c.saved.has("embeddings.LayerNorm.weight"),
        "n_layer": size("n_layer", "num_hidden_layers", most=MOST_LAYERS),
        "d_model": size("n_embd", "hidden_size"),
        "n_head": size("n_head", "num_attention_heads"),
        "head_dim": llama.head_dim,
        "d_ff": size("n_inner", "intermediate_size"),
        # Its makers' code scales the positions beyond these, as a text grows.
        "max_seq_len": size(
            "max_trained_positions", "max_position_embeddings", most=MOST_POSITIONS
        ),
        "norm_eps": lambda c: number(c.fields.spelled("layer_norm_epsilon", "layer_norm_eps"))(c),
        "rope": lambda c: rope(theta=c.fields.spelled("rotary_emb_base", "rope_theta"))(c),
    },
    # The options of its makers' code, as the published text models have them.
    fixed={
        "activation_function": "swiglu",
        "moe_every_n_layers": 0,
        "rotary_emb_fraction": 1,
        "rotary_emb_scale_base": None,
        "scale_attn_weights": True,
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "norm_mlp"), False),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
        **dict.fromkeys(("rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx"), False),
    },
    harmless=(
        "n_positions|rotary_scaling_factor|rotary_head_dim|pad_vocab_size_multiple",
        r"fused_\w+|use_xentropy|dense_seq_output|reorder_and_upcast_attn|parallel_block_tied_norm",
    ),
    tensors=tensors,
    layer=layer,
    prefix="nomic_bert.",
    ignored=(*bert.FAMILY.ignored, "inv_freq"),
    as_trained=as_trained,
    tasks=("embed",),
    gguf=Graph("nomic-bert", lambda c: {**bert.fields(c), **rotary(c)}, any_head_size=False),
)
