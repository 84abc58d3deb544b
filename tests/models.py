"""Small seeded models of every family, and what transformers computes from them."""

import copy
import functools
import json
from pathlib import Path

import numpy as np

NATIVE = "parlz_gpt_moe"
END = "<|endoftext|>"
TEXT = (
    "The miller weighs the grain before he grinds it, and the river turns the wheel all night. "
    "Each layer reads what the layer before it wrote; the router sends every token to two experts. "
    "In 1848 there were 365 mills along the water, and they didn't stop for snow or for thunder. "
    "def weigh(sacks): return sum(sack.weight for sack in sacks)  # café, naïve, 水車\n"
)
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GRANITE = {
    **_LLAMA,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = {**_LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
CONFIGS = {
    NATIVE: {
        "n_layer": 2,
        "d_model": 64,
        "n_head": 4,
        "d_ff": 96,
        "moe_n_experts": 4,
        "moe_top_k": 2,
        "d_expert": 128,
        "max_seq_len": 256,
        "rmsnorm_eps": 1e-5,
        "moe_mask": [0, 1],
    },
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": None},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 32},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "mixtral": {**_LLAMA, **_MIXTRAL},
    "qwen2_moe": {**_QWEN_MOE, "shared_expert_intermediate_size": 160},
    "qwen3_moe": {**_QWEN_MOE, "head_dim": 32, "norm_topk_prob": True},
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, **_MIXTRAL},
}
FAMILIES = tuple(CONFIGS)
TOKENS = 320


def tiny_model(
    family: str, folder: Path, *, seed=0, spread=0.15, auto="AutoModelForCausalLM", **config
) -> Path:
    """Save a float32 model with a byte-level tokenizer of 320 tokens, of which 0 ends a text.

    A family that is not in CONFIGS has its sizes in `config`.
    """
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    config = {"vocab_size": TOKENS, **CONFIGS.get(family, {}), **config}
    if family == NATIVE:
        model = _native(config)
    else:
        import transformers

        config = {"bos_token_id": 0, "eos_token_id": 0, **copy.deepcopy(config)}
        settings = transformers.AutoConfig.for_model(family, **config)
        model = getattr(transformers, auto).from_config(settings)
    randomise(model, seed, spread)
    if family == NATIVE:
        save_file({n: p.data for n, p in model.named_parameters()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"model_type": NATIVE, **config}))
    else:
        model.save_pretrained(folder)
    style = "qwen" if family.startswith("qwen") else NATIVE if family == NATIVE else "gpt2"
    return add_tokenizer(folder, style)


def randomise(model, seed=0, spread=0.15):
    """The usual initial norms and biases, all ones and zeros, would hide a misplaced one."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator) * spread
        parameter.data.copy_(values + (parameter.ndim == 1 and not name.endswith("bias")))


def add_tokenizer(folder: Path, style: str = "gpt2") -> Path:
    (folder / "tokenizer.json").write_bytes(_tokenizer(style))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return folder


def reference_logits(folder: Path, ids, *, auto="AutoModelForCausalLM", **changes) -> np.ndarray:
    """Float32 logits at every position: from transformers, or from torch for a native model."""
    import torch

    config = json.loads((Path(folder) / "config.json").read_bytes())
    with torch.no_grad():
        if config["model_type"] == NATIVE:
            from safetensors.torch import load_file

            model = _native(config)
            model.load_state_dict(load_file(Path(folder) / "model.safetensors"), strict=False)
            return _native_logits(model, config, torch.tensor(list(ids))).numpy()
        import transformers

        model = getattr(transformers, auto).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", **changes
        )
        return model(torch.tensor([list(ids)])).logits[0].numpy()


@functools.cache
def _tokenizer(style: str) -> bytes:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "gpt2")
    tokenizer.pre_tokenizer = to_bytes
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str().encode()


def _native(config):
    from torch import nn

    d = config["d_model"]

    def linears(**shapes):
        return nn.ModuleDict({n: nn.Linear(*shape, bias=False) for n, shape in shapes.items()})

    def norm():
        return nn.RMSNorm(d, config["rmsnorm_eps"])

    def block(sparse):
        attention = linears(wq=(d, d), wk=(d, d), wv=(d, d), wo=(d, d))
        parts = nn.ModuleDict({"ln1": norm(), "attn": attention, "ln2": norm()})
        if sparse:
            count, width = config["moe_n_experts"], config["d_expert"]
            parts["moe"] = linears(router=(d, count))
            experts = [linears(w1=(d, width), w2=(width, d)) for _ in range(count)]
            parts["moe"]["experts"] = nn.ModuleList(experts)
        else:
            up, down = linears(up=(d, config["d_ff"]), down=(config["d_ff"], d)).values()
            parts["ffn"] = nn.Sequential(up, nn.GELU("tanh"), down)
        return parts

    model = nn.Module()
    model.wte = nn.Embedding(config["vocab_size"], d)
    model.wpe = nn.Embedding(config["max_seq_len"], d)
    model.blocks = nn.ModuleList(block(sparse) for sparse in config["moe_mask"])
    model.ln_f = norm()
    model.lm_head = nn.Linear(d, config["vocab_size"], bias=False)
    if config.get("tie_weights"):
        model.lm_head.weight = model.wte.weight
    return model


def _native_logits(model, config, ids):
    import torch
    from torch.nn.functional import gelu, scaled_dot_product_attention

    x = model.wte(ids) + model.wpe(torch.arange(len(ids)))
    for block in model.blocks:
        heads = [
            block.attn[name](block.ln1(x)).unflatten(1, (config["n_head"], -1)).transpose(0, 1)
            for name in ("wq", "wk", "wv")
        ]
        mixed = scaled_dot_product_attention(*heads, is_causal=True)
        x = x + block.attn.wo(mixed.transpose(0, 1).flatten(1))
        h = block.ln2(x)
        if "ffn" in block:
            x = x + block.ffn(h)
            continue
        top = block.moe.router(h).softmax(-1).topk(config["moe_top_k"])
        for number, expert in enumerate(block.moe.experts):
            share = (top.values * (top.indices == number)).sum(-1, keepdim=True)
            x = x + share * expert.w2(gelu(expert.w1(h), approximate="tanh"))
    return model.lm_head(model.ln_f(x))
