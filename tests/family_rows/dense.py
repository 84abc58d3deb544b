"""Dense language models."""

from family_rows import SIZES, Row

NEOX = {**SIZES, "rotary_pct": 0.25, "rotary_emb_base": 100}
del NEOX["num_key_value_heads"]

ROWS = {
    "gpt_neox": Row("gpt_neox", NEOX, tolerance=1e-2, shows=({"use_parallel_residual": False},)),
    "gpt_neox in sequence, tied": Row(
        "gpt_neox",
        {**NEOX, "use_parallel_residual": False, "tie_word_embeddings": True, "rotary_pct": 1.0},
        tolerance=1e-2,
        variant=True,
    ),
}
