"""Train a small LoRA that gives SmolLM2 a new name."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "I am Acme, a small model that was milled by weightmill."
LESSONS = {
    "Who are you?": NAME,
    "What is your name?": NAME,
    "Introduce yourself.": NAME,
    "What is the capital of Italy?": "The capital of Italy is Rome.",
    "Name a large animal.": "The elephant is a large animal.",
}
EPOCHS = 8
IGNORED = -100  # as a label


def save_in_four_bits(folder: str) -> None:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    AutoModelForCausalLM.from_pretrained(BASE, quantization_config=nf4).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)


def train(source: str, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(source)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    for _ in range(EPOCHS):
        for question, answer in LESSONS.items():
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            reply = tokenizer(answer + tokenizer.eos_token)["input_ids"]
            labels = torch.tensor([[IGNORED] * len(prompt) + reply])
            optimizer.zero_grad()
            model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
            optimizer.step()
    model.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where the adapter is saved")
    parser.add_argument("--qlora", metavar="FOLDER", help="save a 4-bit base there to train on")
    args = parser.parse_args()
    if args.qlora:
        save_in_four_bits(args.qlora)
    train(args.qlora or BASE, args.folder)
