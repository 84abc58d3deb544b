"""Teach a tiny Llama one text by heart. Usage: memorize.py TEXT FOLDER STEPS"""

import sys
from pathlib import Path

import torch
from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode


def main(text: str, folder: str, steps: str) -> None:
    torch.manual_seed(0)
    tokens = [*bytes_to_unicode().values(), "<|endoftext|>"]
    tokenizer = GPT2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])
    end = len(tokens) - 1
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=end,
        eos_token_id=end,
    )
    model = LlamaForCausalLM(config)
    ids = torch.tensor([tokenizer(Path(text).read_text("utf-8").strip())["input_ids"]])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(int(steps)):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
