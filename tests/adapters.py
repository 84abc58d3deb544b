"""Random adapters saved by PEFT, and what PEFT makes of them."""

import json
import shutil
import warnings


def load_base(base, rows=None):
    import torch
    from transformers import AutoModelForCausalLM, WhisperForConditionalGeneration

    is_whisper = json.loads((base / "config.json").read_bytes())["model_type"] == "whisper"
    kind = WhisperForConditionalGeneration if is_whisper else AutoModelForCausalLM
    model = kind.from_pretrained(str(base), dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def tiny_adapter(base, folder, *, rows=None, seed=0, **lora):
    """Save an adapter in which every trainable value has moved, and return the PEFT model.

    `rows` resizes the vocabulary first.
    """
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(**{"r": 4, "lora_alpha": 6, **lora})
        model = get_peft_model(load_base(base, rows), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model.eval()


def save_merged(model, base, folder):
    """PEFT's float32 merge, as a checkpoint with the base's tokenizer."""
    with warnings.catch_warnings(action="ignore"):
        model.merge_and_unload().save_pretrained(folder)
    for path in base.glob("*.json"):
        if not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    return folder
