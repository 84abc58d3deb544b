"""Train the embedded example, a native GPT+MoE model, on stories.txt."""

import argparse
import json
import math
import random
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn
from torch.nn import functional

HERE = Path(__file__).parent
BATCH = 4
PEAK_RATE = 4e-3
WARM_UP_STEPS = 50
# Replacing some input tokens teaches the model to find its way back from an unfamiliar prompt.
NOISE = 0.04
BALANCE_WEIGHT = 0.01


@dataclass(frozen=True)
class Config:
    model_type: str = "parlz_gpt_moe"
    vocab_size: int = 640
    n_layer: int = 4
    d_model: int = 96
    n_head: int = 4
    d_ff: int = 192
    moe_n_experts: int = 4
    moe_top_k: int = 2
    d_expert: int = 64
    max_seq_len: int = 256
    rmsnorm_eps: float = 1e-5
    moe_mask: tuple[int, ...] = (0, 1, 0, 1)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.n_head
        self.wq, self.wk, self.wv, self.wo = (
            linear(config.d_model, config.d_model) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            w(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for w in (self.wq, self.wk, self.wv)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        out: Tensor = self.wo(mixed.transpose(1, 2).flatten(2))
        return out


class Expert(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.w1 = linear(config.d_model, config.d_expert)
        self.w2 = linear(config.d_expert, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.w2(functional.gelu(self.w1(x), approximate="tanh"))
        return out


class Mixture(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.top_k = config.moe_top_k
        self.router = linear(config.d_model, config.moe_n_experts)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.moe_n_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and a loss that is least when the experts share the tokens evenly."""
        odds = self.router(x).softmax(-1)
        chosen = torch.zeros_like(odds).scatter(-1, odds.topk(self.top_k).indices, 1.0)
        gates = odds * chosen
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out = out + gates[..., number, None] * expert(x)
        return out, len(self.experts) * (odds.mean((0, 1)) * chosen.mean((0, 1))).sum()


class Block(nn.Module):
    def __init__(self, config: Config, sparse: bool) -> None:
        super().__init__()
        self.sparse = sparse
        self.ln1 = nn.RMSNorm(config.d_model, config.rmsnorm_eps)
        self.attn = Attention(config)
        self.ln2 = nn.RMSNorm(config.d_model, config.rmsnorm_eps)
        if sparse:
            self.moe = Mixture(config)
        else:
            self.ffn = nn.Sequential(
                linear(config.d_model, config.d_ff),
                nn.GELU("tanh"),
                linear(config.d_ff, config.d_model),
            )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.attn(self.ln1(x))
        if not self.sparse:
            return x + self.ffn(self.ln2(x)), torch.zeros(())
        out, imbalance = self.moe(self.ln2(x))
        return x + out, imbalance


class Model(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.d_model)
        self.wpe = nn.Embedding(config.max_seq_len, config.d_model)
        self.blocks = nn.ModuleList(Block(config, bool(sparse)) for sparse in config.moe_mask)
        self.ln_f = nn.RMSNorm(config.d_model, config.rmsnorm_eps)
        self.lm_head = linear(config.d_model, config.vocab_size)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.04)
        # Waves let attention find the previous tokens long before it could learn to from noise.
        rates = torch.logspace(0, -2.5, config.d_model // 2)
        angles = torch.arange(config.max_seq_len)[:, None] * rates
        self.wpe.weight.data = 0.06 * torch.cat([angles.sin(), angles.cos()], dim=1)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        imbalance = torch.zeros(())
        for block in self.blocks:
            x, more = block(x)
            imbalance = imbalance + more
        return self.lm_head(self.ln_f(x)), imbalance


def train_tokenizer(text: str, size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    # Merges are learnt within words, so that a prompt which ends at a word ends at a token.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    # Version 1 of .pap applies them to the whole text.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def window(text: str, tokenizer: Tokenizer, length: int) -> list[int]:
    """Tokens from the start of a story or a sentence, where a prompt would start."""
    boundary = random.choice([r"^|\n\n", r"^|\n\n", r"[.?] "])
    start = random.choice([match.end() for match in re.finditer(boundary, text)])
    looped = f"{text[start:]}\n{text}"
    ids: list[int] = tokenizer.encode(looped[: 5 * length]).ids
    return ids[:length]


def train(model: Model, config: Config, text: str, tokenizer: Tokenizer, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in range(1, steps + 1):
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(1, step / WARM_UP_STEPS) * decay
        ids = torch.tensor([window(text, tokenizer, config.max_seq_len + 1) for _ in range(BATCH)])
        inputs, targets = ids[:, :-1], ids[:, 1:]
        noise = torch.randint_like(inputs, config.vocab_size)
        logits, imbalance = model(torch.where(torch.rand(inputs.shape) < NOISE, noise, inputs))
        loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        (loss + BALANCE_WEIGHT * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def continuation(model: Model, tokenizer: Tokenizer, prompt: str, count: int) -> str:
    ids = tokenizer.encode(prompt).ids
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]))[0][0, -1].argmax()))
    return str(tokenizer.decode(ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parent / "src/weightmill/example")
    parser.add_argument("--steps", type=int, default=1800)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    config, text = Config(), (HERE / "stories.txt").read_text(encoding="utf-8")
    tokenizer = train_tokenizer(text, config.vocab_size)
    model = Model(config)
    train(model, config, text, tokenizer, args.steps)

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "config.json").write_text(json.dumps(asdict(config), indent=2) + "\n")
    tokenizer.save(str(args.out / "tokenizer.json"), pretty=False)
    save_file(model.state_dict(), args.out / "model.safetensors")
    for prompt in ("The", "Once upon a time", "Hello", "The meaning of life is"):
        print(f"\n{continuation(model, tokenizer, prompt, 150)}")


if __name__ == "__main__":
    main()
