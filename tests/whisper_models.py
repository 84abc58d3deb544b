"""A small random Whisper checkpoint, saved by transformers."""

import json
from pathlib import Path

TEXT_TOKENS = 50_257  # and one more in a multilingual model


def tiny_whisper(folder: Path, dtype: str = "float32", **config) -> Path:
    """With the real vocabulary size by default, so that whisper.cpp runs it."""
    import torch
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    d_model, rows = config.get("d_model", 64), config.get("vocab_size", 51_865)
    count = min(TEXT_TOKENS + (rows >= 51_865), rows - 8)
    defaults = {
        "vocab_size": rows,
        "d_model": d_model,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 4 * d_model,
        "decoder_ffn_dim": 4 * d_model,
        "bos_token_id": count - 1,
        "eos_token_id": count - 1,
        "pad_token_id": count - 1,
        "decoder_start_token_id": count,
        "begin_suppress_tokens": None,
    }
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**{**defaults, **config}))
    with torch.no_grad():
        # Fresh biases and norms are all alike, which would hide two of them being swapped.
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=model.config.num_mel_bins).save_pretrained(folder)
    _save_tokenizer(folder, count)
    return folder


def _save_tokenizer(folder: Path, count: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(left, right) for left in alphabet for right in alphabet][: count - 257]
    tokens = [*alphabet, *map("".join, merges), "<|endoftext|>"]
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|startoftranscript|>", "<|en|>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "vocab.json").write_text(json.dumps(vocab))
    added = {"<|startoftranscript|>": count, "<|en|>": count + 1}
    (folder / "added_tokens.json").write_text(json.dumps(added))
