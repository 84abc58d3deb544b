"""Loads a checkpoint into transformers, in float32, by as few of our own steps as possible."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open

from weightmill.dtypes import FLOATS, Array
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS
from weightmill.sources.checkpoints.names import CONFIG
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.verification.checks import NotRun
from weightmill.verification.prompts import MOST_TOKENS
from weightmill.verification.widening import Product, widened

# A config may name a kernel on the hub as its attention or its experts, which is code to run.
IMPLEMENTATIONS = {"attn_implementation": "eager", "experts_implementation": "eager"}
UNWANTED = {
    *CONFIG_KEYS,
    "auto_map",
    *(dash + key for key in IMPLEMENTATIONS for dash in ("", "_")),
}
FP8_TYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
}


@contextmanager
def quietly() -> Iterator[None]:
    """No progress bars, advice or gradients."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def source_model(checkpoint: Checkpoint, adapter: Checkpoint | None) -> Any:
    """The source as a language model or as Whisper, with the adapter applied by PEFT."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise NotRun(f"transformers has no model of the type {kind!r}, and no model's code is run")
    # `checkpoint.config` describes the merged model, whose vocabulary or tie may be new.
    saved = read_json(checkpoint.companions[CONFIG])
    options = {key: value for key, value in saved.items() if key not in UNWANTED}
    config = transformers.CONFIG_MAPPING[kind].from_dict(options, **IMPLEMENTATIONS)
    model_class = _model_class(config)
    # transformers would allocate and initialise whatever the config asks for and the files lack.
    with torch.device("meta"):
        declared = model_class(config).num_parameters()
    if declared > (held := sum(tensor.size for tensor in checkpoint.tensors.values())):
        raise NotRun(f"config.json describes {declared:,} weights, and the source has {held:,}")
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state_dict(widened(checkpoint.tensors, checkpoint.config)),
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        **IMPLEMENTATIONS,
    )
    if report["missing_keys"]:
        raise NotRun(f"transformers finds no {min(report['missing_keys'])} in the source")
    return (_adapted(model, adapter, checkpoint.config) if adapter else model).eval()


def folder_model(folder: Path) -> tuple[Any, list[str]]:
    """A checkpoint as its user would load it, and the tensors that transformers did not find."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model, report = _model_class(config).from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        **IMPLEMENTATIONS,
    )
    return model.eval(), sorted(report["missing_keys"])


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    with quietly():
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False, local_files_only=True
        )


def logits(model: Any, ids: Sequence[int]) -> Array:
    values: Array = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    return values


def transcribe(model: Any, samples: Array, rate: int, start: list[int], end: int) -> list[int]:
    """Whisper's greedy choice among the text tokens, which are those before `end`."""
    extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    features = extractor(samples, sampling_rate=rate, return_tensors="pt").input_features
    heard = model.get_encoder()(features)
    ids: list[int] = []
    while len(ids) < MOST_TOKENS:
        given = torch.tensor([start + ids])
        scores = model(encoder_outputs=heard, decoder_input_ids=given, use_cache=False).logits
        if (best := int(scores[0, -1, : end + 1].argmax())) == end:
            break
        ids.append(best)
    return ids


def state_dict(tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    files: dict[str, tuple[Any, frozenset[str]]] = {}
    state = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored) and tensor.path.endswith(".safetensors"):
            if tensor.path not in files:
                opened = safe_open(tensor.path, "pt")
                files[tensor.path] = opened, frozenset(opened.keys())  # type: ignore[no-untyped-call]
            file, names = files[tensor.path]
            if name in names:  # unless our reader has removed a prefix such as `module.`
                state[name] = file.get_tensor(name)
                continue
        state[name] = _product(tensor) if isinstance(tensor, Product) else _loaded(tensor)
    return state


def _loaded(tensor: Tensor) -> torch.Tensor:
    values = tensor.load()
    return torch.from_numpy(values.astype(np.float32) if tensor.dtype in FLOATS else values.copy())


def _product(weight: Product) -> torch.Tensor:
    raw = torch.from_numpy(weight.codes.load().view(np.uint8).copy())
    codes = raw.view(FP8_TYPES[weight.codes.dtype]).float().view(-1, weight.height, weight.cols)
    grids = torch.from_numpy(weight.grids())
    scales = grids.view(len(codes), -1, grids.shape[-1])
    for axis, side in enumerate(weight.block, start=1):
        scales = scales.index_select(axis, torch.arange(codes.shape[axis]) // side)
    return (codes * scales).view(weight.shape).bfloat16()


def _model_class(config: Any) -> Any:
    if config.model_type == "whisper":
        return transformers.WhisperForConditionalGeneration
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False) or type(config) not in known:
        raise NotRun(f"{config.model_type} is not a causal language model in transformers")
    return known[type(config)]


def _adapted(model: Any, adapter: Checkpoint, merged_config: Mapping[str, Any]) -> Any:
    try:
        import peft
    except ImportError:
        raise NotRun(
            "the reference for an adapter needs PEFT. Install it with: pip install peft"
        ) from None
    if (rows := merged_config.get("vocab_size")) not in (None, model.config.vocab_size):
        model.resize_token_embeddings(rows, mean_resizing=False)
    # Unmerged, it computes what was trained. PEFT's merge is wrong for the ends of a tied model.
    return peft.PeftModel.from_pretrained(model, str(adapter.folder)).get_base_model()
