"""Has transformers load the source, in float32, and by itself wherever it can."""

import copy
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from weightmill.dtypes import FLOATS, Array
from weightmill.formats.inputs import Sources
from weightmill.formats.vllm.config import scheme_in
from weightmill.models.reading.registry import for_transformers, own_layout
from weightmill.sources.checkpoints.checkpoint import Checkpoint, is_consolidated
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import has_mxfp4
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.names import (
    ADAPTER_CONFIG,
    CONFIG,
    adapter_weights,
    is_vocabulary,
)
from weightmill.sources.checkpoints.packings.fp4 import with_blocks_widened
from weightmill.sources.lora.config import read_lora_config
from weightmill.tensors.recipes.tensor import Stored, Tensor
from weightmill.verification.checks import NotRun
from weightmill.verification.prompts import MOST_TOKENS
from weightmill.verification.widening import Product

IMPLEMENTATIONS = {"attn_implementation": "eager", "experts_implementation": "eager"}
MOST_WEIGHTS_PER_ELEMENT = 2  # as in MXFP4
PEFT_PREFIX = "base_model.model."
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


def source_model(sources: Sources, auto: Any = None) -> tuple[str, Any]:
    """How the source was loaded, and the model, with the adapter applied by PEFT.

    `auto` is one of transformers' Auto classes; by default, the one that generates text.
    """
    adapter, merged = sources.adapter, sources.source
    base = sources.opened["source"]  # `merged` may have another vocabulary, or another head
    config, tensors = _plain(sources, base)

    def load(described: Mapping[str, Any], folder: Path | None) -> tuple[Any, list[str]]:
        own = _config(described)
        if adapter is not None and "id2label" in merged.config:
            own.id2label = {int(key): text for key, text in merged.config["id2label"].items()}
        kind = auto or _generating(own)
        empty = _empty(kind, own, sum(tensor.size for tensor in tensors.values()))
        if folder is None:
            state = state_dict(with_blocks_widened(tensors))
            return _load(type(empty), None, empty.config, state_dict=state)
        options = {"quantization_config": _mxfp4(own, described)} if has_mxfp4(described) else {}
        return _load(kind, folder, own, **options)

    # Where the user named a model's folder, transformers gets that, whatever we made of it.
    named = Path(sources.settings.source)
    folder = named if named.is_absolute() and (named / CONFIG).exists() else base.folder
    # It cannot be told one file of a folder, and on a CPU it widens nothing as the runtimes do.
    is_as_saved = tensors == base.tensors and not (named.is_file() or base.left_out)
    name, loaded = "transformers", None
    if is_as_saved:
        with suppress(Exception):  # such as weights under names that it does not look for
            loaded = load(read_json(folder / CONFIG), folder)
    if loaded is None or _lacking(loaded[1], adapter):
        name = "transformers, given the tensors"
        loaded = None  # frees the first attempt
        loaded = load(config, None)
    model, missing = loaded
    if lacking := _lacking(missing, adapter):
        raise NotRun(f"transformers finds no {lacking[0]} in the source")
    # It has by itself applied an adapter that lies in the model's folder.
    if adapter is not None and not getattr(model, "_hf_peft_config_loaded", False):
        model = _adapted(model, adapter, merged.config)
    return name if adapter is None else f"{name} with PEFT", model.eval()


def folder_model(
    folder: Path, tensors: Mapping[str, Tensor] | None = None
) -> tuple[Any, list[str]]:
    """A checkpoint as its user would load it, and the tensors that transformers did not find.

    `tensors` take the place of the folder's own.
    """
    saved = read_json(folder / CONFIG)
    config = _config(saved)
    if tensors is None:
        if scheme_in(saved):
            config.quantization_config = saved["quantization_config"]
        model, missing = _load(_generating(config), folder, config)
    else:
        empty = _empty(_generating(config), config, sum(each.size for each in tensors.values()))
        model, missing = _load(type(empty), None, empty.config, state_dict=state_dict(tensors))
    return model.eval(), missing


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    """The tokenizer may lie with the adapter."""
    files = [path for name, path in checkpoint.companions.items() if is_vocabulary(name)]
    with quietly():
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            files[0].parent, trust_remote_code=False, local_files_only=True
        )
    # A class that finds none of its files starts with nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise NotRun("transformers finds no vocabulary in the source")
    return tokenizer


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


def _plain(sources: Sources, base: Checkpoint) -> tuple[Mapping[str, Any], Mapping[str, Tensor]]:
    """The config and the tensors to give transformers, if it cannot load them by itself."""
    unadapted = copy.copy(sources)
    unadapted.adapter = None  # which is left to PEFT
    tensors = unadapted.weights(base)
    if is_consolidated(base):
        return own_layout().config(base), own_layout().tensors(base, tensors)
    return base.config, tensors


def _empty(auto: Any, config: Any, held: int) -> Any:
    """transformers would allocate and initialise whatever a config asks for and the files lack."""
    with torch.device("meta"):
        empty = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
    if (declared := empty.num_parameters()) > MOST_WEIGHTS_PER_ELEMENT * held:
        raise NotRun(f"config.json describes {declared:,} weights, and the source has {held:,}")
    return empty


def _config(saved: Mapping[str, Any]) -> Any:
    saved = for_transformers(saved)
    kind = saved.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise NotRun(f"transformers has no model of the type {kind!r}, and no model's code is run")
    return transformers.CONFIG_MAPPING[kind].from_dict(saved, **IMPLEMENTATIONS)


def _mxfp4(config: Any, saved: Mapping[str, Any]) -> Any:
    config.quantization_config = dict(saved["quantization_config"])
    return transformers.Mxfp4Config(dequantize=True)


def _generating(config: Any) -> Any:
    if (
        type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        and config.is_encoder_decoder
    ):
        return transformers.AutoModelForSpeechSeq2Seq
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # Some text models are listed only among those that take pictures.
    sees = config.sub_configs or type(config) not in known
    if sees and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if getattr(config, "is_encoder_decoder", False) or type(config) not in known:
        raise NotRun(f"{config.model_type} is not a causal language model in transformers")
    return transformers.AutoModelForCausalLM


def _load(kind: Any, folder: Path | None, config: Any, **options: Any) -> tuple[Any, list[str]]:
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        local_files_only=True,
        **IMPLEMENTATIONS,
        **options,
    )
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        compressor.decompress_model(model)  # to BF16, as the first step of running it would
    # MXFP4 experts arrive as BF16, which holds them exactly.
    return torch.nn.Module.float(model), sorted(report["missing_keys"])


def _lacking(missing: Sequence[str], adapter: Checkpoint | None) -> list[str]:
    """Without BERT's pooler where nothing reads it, and a head that the adapter brings."""
    brought = tuple(adapter.tensors) if adapter else ()
    return [
        name
        for name in missing
        if not name.startswith("pooler.") and not any(own.endswith(name) for own in brought)
    ]


def _adapted(model: Any, adapter: Checkpoint, merged_config: Mapping[str, Any]) -> Any:
    if read_lora_config(adapter).from_mlx:
        raise NotRun("PEFT does not load an adapter of mlx-lm's")
    try:
        import peft
    except ImportError:
        raise NotRun(
            "the reference for an adapter needs PEFT. Install it with: pip install peft"
        ) from None
    rows = text_config(merged_config).get("vocab_size")
    if rows not in (None, model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(rows, mean_resizing=False)
    # Unmerged, it computes what was trained. PEFT's merge is wrong for the ends of a tied model.
    with _as_peft_saves_it(adapter) as folder:
        return peft.PeftModel.from_pretrained(model, str(folder)).get_base_model()


@contextmanager
def _as_peft_saves_it(adapter: Checkpoint) -> Iterator[Path]:
    """Of a trainer's state dict, PEFT would load nothing, and say nothing."""
    is_plain = all(name.startswith(PEFT_PREFIX) for name in adapter.tensors)
    if is_plain and adapter_weights(adapter.listing) and not adapter.shadowing:
        yield adapter.folder
        return
    state = {
        PEFT_PREFIX + name.rpartition(PEFT_PREFIX)[2]: tensor.contiguous()
        for name, tensor in state_dict(adapter.tensors).items()
    }
    with TemporaryDirectory(prefix="weightmill-") as folder:
        shutil.copy(adapter.companions[ADAPTER_CONFIG], Path(folder, ADAPTER_CONFIG))
        save_file(state, Path(folder, "adapter_model.safetensors"))
        yield Path(folder)
