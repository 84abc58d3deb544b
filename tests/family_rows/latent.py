"""DeepSeek's relatives, some with sparse attention, and MiniMax-M2."""

import base64
import json
import shutil
from dataclasses import replace
from functools import partial

from models import END, TEXT, TOKENS
from safetensors.numpy import load_file, save_file

from family_rows import SIZES, Row, logits
from family_rows.mixtures import (
    DEEPSEEK,
    GROUPS,
    LATENT_LORA,
    NARROW,
    V3,
    lora,
    rope,
    with_state,
    yarn,
)
from weightmill.sources.tokenizers.byte_level import to_bytes
from weightmill.sources.tokenizers.patterns import KIMI

family = partial(Row, make=with_state, lora=LATENT_LORA, mlx="converted")
variant = partial(Row, make=with_state, variant=True, spread=0.15)
CURRENT = ("current",)
WITH_PICTURES = "AutoModelForImageTextToText"
INNER = {"vocab_size": TOKENS, "bos_token_id": 0, "eos_token_id": 0}
OWN_CODE = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def kimis_tokenizer():
    """Its two special tokens follow the ranked ones."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    steps = [
        pre_tokenizers.Split(Regex(KIMI), "isolated"),
        pre_tokenizers.ByteLevel(False, False, False),
    ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": TOKENS - 2, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(**options))
    tokenizer.add_special_tokens(["[BOS]", END])
    return tokenizer


def with_tiktoken(folder):
    """As Moonshot publishes a tokenizer: ranks, and code that must never run."""
    tokenizer = kimis_tokenizer()
    *ranked, bos, eos = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    lines = (f"{base64.b64encode(to_bytes(t)).decode()} {n}\n" for n, t in enumerate(ranked))
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text(f"raise SystemExit\npat_str = {KIMI!r}\n")
    (folder / "tokenizer.json").unlink()
    added = {tokenizer.token_to_id(t): {"content": t, "special": True} for t in (bos, eos)}
    update_json(
        folder / "tokenizer_config.json",
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        added_tokens_decoder=added,
        bos_token=bos,
    )
    for name in ("config.json", "generation_config.json"):
        update_json(folder / name, bos_token_id=TOKENS - 2, eos_token_id=TOKENS - 1)
    return folder


def kimi_k2(row, folder):
    """transformers computes its twin, which lies beside it."""
    twin = with_state(replace(row, model_type="deepseek_v3"), folder.with_name("twin"))
    shutil.copytree(twin, folder)
    update_json(folder / "config.json", model_type="kimi_k2", **OWN_CODE)
    return with_tiktoken(folder)


def kimi_k25(row, folder):
    path = with_state(row, folder) / "model.safetensors"
    tensors = {
        name.replace(".model.blocks.", ".model.layers.").removeprefix("model."): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    update_json(folder / "config.json", text_config=text | OWN_CODE | {"model_type": "kimi_k2"})
    return folder


def logits_of_twin(row, source, path, **changes):
    return logits(row, source.with_name("twin"), path, **changes)


KIMI_K2 = {**V3, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
MOON_VIT = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
MOON_VIT |= {"num_attention_heads": 2, "patch_size": 2, "pos_emb_height": 4, "pos_emb_width": 4}
KIMI_K25 = {
    "text_config": KIMI_K2 | INNER,
    "vision_config": MOON_VIT,
    "projection_hidden_size": 32,
    "tie_word_embeddings": False,
}

# A query chooses a quarter of the prompt. With few heads, many tokens would tie at a score of 0.
INDEXER = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 64}
V32 = V3 | INDEXER
GLM5 = DEEPSEEK | INDEXER | rope()
SPARSE_LORA = lora(*LATENT_LORA["target_modules"], "wq_b", "wk", "weights_proj")
NEARLY_AS_MANY = {"index_topk": 25}

MINIMAX = {**SIZES, "head_dim": 32, "num_local_experts": 8, "num_experts_per_tok": 2}
MINIMAX |= {"intermediate_size": 64}
growing = partial(yarn, original_max_position_embeddings=16, llama_4_scaling_beta=0.1)
MISTRAL4 = DEEPSEEK | growing(mscale=1.0, mscale_all_dim=1.0) | {"first_k_dense_replace": 0}
MISTRAL4 |= {"max_position_embeddings": 256}
PIXTRAL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
PIXTRAL |= {"model_type": "pixtral", "num_attention_heads": 2, "image_size": 16, "patch_size": 4}

ROWS = {
    "kimi_k2": family("kimi_k2", KIMI_K2, make=kimi_k2, results=logits_of_twin, mlx="run"),
    "kimi_k25": family(
        "kimi_k25", KIMI_K25, auto=WITH_PICTURES, lora=lora("q_b_proj", "kv_b_proj"), mlx="run"
    ),
    "kimi_k25 as published": variant(
        "kimi_k25", KIMI_K25, auto=WITH_PICTURES, spread=0.06, make=kimi_k25, mlx="converted"
    ),
    "deepseek_v32": family(
        "deepseek_v32", V32, judges=CURRENT, lora=SPARSE_LORA, shows=(NEARLY_AS_MANY, yarn())
    ),
    "deepseek_v32 with unequal mscales and listed layers": variant(
        "deepseek_v32",
        V32
        | NARROW
        | yarn(mscale=1.3, mscale_all_dim=0.6)
        | {"mlp_layer_types": ["dense", "dense", "sparse"], "tie_word_embeddings": True},
        judges=CURRENT,
        mlx="run",
    ),
    "glm_moe_dsa": family(
        "glm_moe_dsa", GLM5, judges=CURRENT, lora=SPARSE_LORA, shows=(NEARLY_AS_MANY,)
    ),
    "glm_moe_dsa with shared indexers": variant(
        "glm_moe_dsa",
        GLM5 | NARROW | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"},
        judges=CURRENT,
        shows=({"indexer_types": ["full", "shared", "shared", "shared"]},),
    ),
    "minimax_m2": family(
        "minimax_m2",
        MINIMAX | rope(partial_rotary_factor=0.5),
        lora=lora("q_proj", "o_proj") | {"target_parameters": ["experts.gate_up_proj"]},
        shows=(rope(partial_rotary_factor=1.0),),
    ),
    "minimax_m2 tied, with YaRN": variant(
        "minimax_m2",
        MINIMAX | NARROW | yarn(partial_rotary_factor=0.5) | {"tie_word_embeddings": True},
    ),
    "mistral4": family(
        "mistral4",
        MISTRAL4,
        auto=WITH_PICTURES,  # the only list that transformers has it in
        shows=(
            growing(
                mscale=1.0,
                mscale_all_dim=1.0,
                llama_4_scaling_beta=0.0,
                partial_rotary_factor=1 / 3,
            ),
            {"norm_topk_prob": False},
        ),
    ),
    "mistral4 with groups, unequal mscales and split pairs": variant(
        "mistral4",
        MISTRAL4
        | NARROW
        | GROUPS
        | growing(mscale=1.3, mscale_all_dim=0.6)
        | {"rope_interleave": False, "first_k_dense_replace": 1, "q_lora_rank": None},
        auto=WITH_PICTURES,
        shows=({"topk_group": 2},),
        mlx="run",
    ),
    "mistral3 around mistral4": variant(
        "mistral3",
        {
            "text_config": MISTRAL4 | NARROW | INNER | {"model_type": "mistral4"},
            "vision_config": PIXTRAL,
            "tie_word_embeddings": False,
        },
        auto=WITH_PICTURES,
        mlx="converted",
    ),
}
