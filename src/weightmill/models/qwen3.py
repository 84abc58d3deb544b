"""Qwen3: Qwen2 with normed queries and keys in place of their biases, which may also rerank."""

from weightmill.models import qwen2
from weightmill.models.parts.attention import attention_biases
from weightmill.models.reading.family import Graph, Port

NORMED = {"qk_norm": True, "biases": attention_biases}
PORT = Port(biases=(False,), rope_keys="either", unread=("sliding_window",))
FAMILY = qwen2.FAMILY.but(
    "Qwen3",
    defaults={"head_dim": 128},
    config=NORMED,
    tasks=("generate", "embed", "rerank"),
    gguf=Graph("qwen3"),
    mlx=PORT,
    view=True,
)
