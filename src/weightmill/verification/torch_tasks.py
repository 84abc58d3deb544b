"""What transformers makes of an embedder, a reranker or an encoder-decoder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from weightmill.dtypes import Array
from weightmill.formats.inputs import Sources
from weightmill.models.heads.ranking import relevant
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.modules import modules_of
from weightmill.verification.checks import NotRun
from weightmill.verification.torch_models import source_model, tokenizer_of

POOLINGS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


def embeddings(sources: Sources, texts: Sequence[Sequence[int]], pooling: str) -> tuple[str, Array]:
    """`pooling` holds only if sentence-transformers' files name none."""
    pool = POOLINGS[_pooling(sources.source) or pooling]
    name, model = source_model(sources, transformers.AutoModel)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    states = (encoder(torch.tensor([ids])).last_hidden_state[0] for ids in texts)
    vectors = torch.stack([pool(each) for each in states])
    for module in modules_of(sources.source):
        if module.kind == "Dense":
            vectors = _dense(sources.source, module.folder, vectors)
    return name, vectors.numpy()


def scores(
    sources: Sources, pairs: Sequence[tuple[str, str]], template: str | None, *, is_causal: bool
) -> tuple[str, Array]:
    """[documents, labels], in the form that llama.cpp ranks by.

    An encoder's are logits, and of two labels the log-odds of the relevant one. A language
    model's are probabilities, with that of "yes" first.
    """
    tokenizer, config = tokenizer_of(sources.source), sources.source.config
    if template is None:
        texts = [dict(tokenizer([a], [b], return_tensors="pt")) for a, b in pairs]
    else:
        filled = [template.replace("{query}", a).replace("{document}", b) for a, b in pairs]
        texts = [{"input_ids": torch.tensor([tokenizer.encode(text)])} for text in filled]
    if "SequenceClassification" not in " ".join(config.get("architectures") or ()) and template:
        name, model = source_model(sources)
        answers = _answers(sources.source) or tokenizer.convert_tokens_to_ids(["yes", "no"])
        chosen = torch.cat([model(**text).logits[:, -1, answers] for text in texts])
        return name, chosen.softmax(-1).numpy()
    name, model = source_model(sources, transformers.AutoModelForSequenceClassification)
    if getattr(model.config, "type_vocab_size", 0) < 2:  # whatever its tokenizer gives
        texts = [{"input_ids": text["input_ids"]} for text in texts]
    logits = torch.cat([model(**text).logits for text in texts])
    if logits.shape[1] == 2:
        first = relevant([str(model.config.id2label[number]) for number in (0, 1)])
        logits = logits[:, [first]] - logits[:, [1 - first]]
    if is_causal and logits.shape[1] == 1:
        logits = torch.cat([logits, torch.zeros_like(logits)], 1)
    return name, (logits.softmax(-1) if is_causal else logits).numpy()


def decoder_logits(
    sources: Sources, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> tuple[str, list[Array]]:
    """For each text and answer, the logits from which each token of the answer is chosen."""
    name, model = source_model(sources, transformers.AutoModelForSeq2SeqLM)
    start = model.generation_config.decoder_start_token_id
    start = model.config.pad_token_id if start is None else start
    given = [
        (torch.tensor([text]), torch.tensor([[start, *answer[:-1]]])) for text, answer in pairs
    ]
    runs = (model(text, decoder_input_ids=answer, use_cache=False) for text, answer in given)
    return name, [run.logits[0].numpy() for run in runs]


def _dense(checkpoint: Checkpoint, folder: str, vectors: torch.Tensor) -> torch.Tensor:
    config = read_json(checkpoint.companions[f"{folder}/config.json"])
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation != "Identity" or config.get("use_residual"):
        raise NotRun(f"the reference runs only linear Dense modules, and {folder} is none")
    if (path := checkpoint.folder / folder / "model.safetensors").exists():
        state = load_file(path)
    else:
        state = torch.load(
            checkpoint.folder / folder / "pytorch_model.bin", "cpu", weights_only=True
        )
    weight, bias = state["linear.weight"].float(), state.get("linear.bias", torch.zeros(1))
    return vectors @ weight.T + bias.float()


def _answers(checkpoint: Checkpoint) -> list[int]:
    """The ids of "yes" and "no", if sentence-transformers' files give them."""
    folders = [module.folder for module in modules_of(checkpoint) if module.kind == "LogitScore"]
    configs = [read_json(checkpoint.companions[f"{folder}/config.json"]) for folder in folders]
    return [config[f"{answer}_token_id"] for config in configs for answer in ("true", "false")]


def _pooling(checkpoint: Checkpoint) -> str | None:
    modes: list[str] = []
    for module in modules_of(checkpoint):
        if module.kind == "Pooling":
            modes += _modes(read_json(checkpoint.companions[f"{module.folder}/config.json"]))
        elif module.kind not in ("Transformer", "Dense", "Normalize"):
            raise NotRun(f"the reference does not run sentence-transformers' {module.kind} module")
    if len(modes) > 1 or not POOLINGS.keys() >= set(modes):
        raise NotRun(f"the reference does not pool by {' and '.join(modes)}")
    return next(iter(modes), None)


def _modes(config: Mapping[str, Any]) -> list[str]:
    """Newer releases of sentence-transformers name them, and older ones have a flag for each."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    return [_FLAGS.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in config]
