"""How an embedding model's token vectors become one, as sentence-transformers' files say."""

from collections.abc import Mapping
from typing import Any

from weightmill import losses
from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.models.reading.config import Config
from weightmill.models.reading.fields import shown
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.modules import Module, modules_of

# By sentence-transformers' names, llama.cpp's numbers.
POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}
RANK = 4
# Before version 5.4, each mode had a flag of its own.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def pooling_fields(c: Config) -> dict[str, Any]:
    checkpoint, usual = c.saved.checkpoint, "lasttoken" if c.table.head and c.causal else "mean"
    modules = modules_of(checkpoint)
    require_only(checkpoint, "Pooling", "Normalize", *c.modules)
    pooling = next((module for module in modules if module.kind == "Pooling"), None)
    if pooling is None:
        mode = usual
        warn(
            f"{checkpoint.label} has no modules.json with a Pooling module, so the output's "
            f"pooling is {usual}. llama.cpp's --pooling overrides it."
        )
    else:
        mode = _mode(checkpoint, pooling, any(each.kind == "Normalize" for each in modules))
    _refuse_text_steps(c)
    return {"pooling_type": POOLINGS[mode]}


def require_only(checkpoint: Checkpoint, *kinds: str) -> None:
    """Refuse the modules after the transformer, but for these kinds."""
    for module in modules_of(checkpoint):
        if module.kind not in ("Transformer", "Dropout", *kinds):
            raise WrongTarget(
                f"modules.json of {checkpoint.label} lists a {module.kind} module, which llama.cpp "
                "cannot apply to this model, so the results would be another model's. To convert "
                "without it, remove it from modules.json in a copy of the folder."
            )


def module_config(checkpoint: Checkpoint, module: Module) -> Mapping[str, Any]:
    name = f"{module.folder}/config.json"
    if name not in checkpoint.companions:
        raise WeightmillError(
            f"modules.json of {checkpoint.label} lists a {module.kind} module, and {name} is "
            "missing. Download or copy the whole folder again."
        )
    return read_json(checkpoint.companions[name])


def _mode(checkpoint: Checkpoint, module: Module, normalised: bool) -> str:
    config = module_config(checkpoint, module)
    modes = config.get("pooling_mode")
    if modes is None:
        flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
        names = (flag.removeprefix("pooling_mode_") for flag in flags)
        modes = [_FLAGS.get(name, name) for name in names] or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    if mode == "mean_sqrt_len_tokens" and normalised:
        mode = "mean"  # They differ only in length.
    if not isinstance(mode, str) or mode not in POOLINGS:
        raise WrongTarget(
            f"{module.folder}/config.json of {checkpoint.label} pools by {shown(mode)}. llama.cpp "
            f"pools by one of {', '.join(POOLINGS)}."
        )
    if config.get("include_prompt") is False and mode != "lasttoken":
        losses.refuse(
            "pooling",
            f"{checkpoint.label} leaves a prompt's tokens out of its pooling, and llama.cpp pools "
            "them all. Texts with a prompt get other vectors.",
        )
    return mode


def _refuse_text_steps(c: Config) -> None:
    """What sentence-transformers does around the model, and a caller of llama.cpp must do."""
    checkpoint = c.saved.checkpoint
    whole, transformer = (
        read_json(checkpoint.companions[name]) if name in checkpoint.companions else {}
        for name in ("config_sentence_transformers.json", "sentence_bert_config.json")
    )
    steps = []
    prompts, name = whole.get("prompts"), whole.get("default_prompt_name")
    if isinstance(prompts, dict) and isinstance(name, str) and prompts.get(name):
        steps.append(f"puts the prompt {shown(prompts[name])} before each text")
    # llama.cpp's WordPiece always does so.
    if transformer.get("do_lower_case") and c.saved.vocabulary(c.vocab_size).kind != "wordpiece":
        steps.append("turns each text to lower case")
    if whole.get("truncate_dim"):
        steps.append(f"keeps the first {shown(whole['truncate_dim'])} values of each vector")
    if steps:
        losses.refuse(
            "pooling",
            f"With {checkpoint.label}, sentence-transformers {' and '.join(steps)}. A GGUF file "
            "cannot say so, and each caller would have to do that.",
        )
