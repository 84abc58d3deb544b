"""What a checkpoint's files are, judged by their names alone, so that nothing need be fetched."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from weightmill.errors import WeightmillError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
PARAMS = "params.json"  # Mistral's own config
MODULES = "modules.json"  # sentence-transformers' list of modules
CARD = "README.md"
SPLIT_META = "_split_meta.json"
INDEX_SUFFIX = ".index.json"
WEIGHTS_KEY = "transformers_weights"  # in config.json

# PEFT's, and then mlx-lm's, which also keeps numbered copies from the course of training.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_ADAPTER_FILE = r"adapter_model\..*|(\d+_)?adapters\.safetensors"
_PICKLE = r"\.(bin|pt|pth|ckpt)"

# In order of preference. Each may stand alone or, with INDEX_SUFFIX, name the index of shards.
_WEIGHTS = tuple(
    re.compile(rf"({pattern})(\.index\.json)?")
    for pattern in (
        r"model\.safetensors",
        r"quant_model_weight(s|_\w+)?\.safetensors",
        r"pytorch_model\.bin",
        r"pytorch_model_fsdp(_0)?\.bin",
        r"consolidated\.safetensors",
        r".+\.safetensors",
        rf"model{_PICKLE}",
        rf".+{_PICKLE}",
    )
)
_NOT_WEIGHTS = re.compile(
    rf"\..*|{_ADAPTER_FILE}|(optimizer|scheduler|scaler|rng_state|training_args).*{_PICKLE}"
    r"|(.*tokenizer|ggml-.*|.*\.ncnn|openvino_.*)\.bin|value_head\.\w+|random_states_\d+\.\w+"
    # The pieces of a distributed run.
    r"|.*(zero_pp_rank_|_optim_states|_world_size_\d+_rank_|_fsdp(_\d+)?_rank\d).*"
)
_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_VOCABULARY = re.compile(
    r"(tokenizer|vocab|tekken)\.json|vocab\.txt|[\w.-]+\.tiktoken"
    r"|(tokenizer|spiece|tiktoken|sentencepiece(\.bpe)?)\.model"
)
_MISTRAL_VOCABULARY = re.compile(r"tokenizer\.model\.v\d+(m\d+)?")
_SENTENCE_FILE = re.compile(
    r"(modules|sentence_[\w-]+_config|config_sentence_transformers|router_config)\.json"
)
_WITH_VOCABULARY = re.compile(
    r"(tokenizer_config|added_tokens|special_tokens_map)\.json|merges\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[\w.-]+\.jinja"
)
_COMPANION = re.compile(
    r"""
    (adapter_|generation_|preprocessor_|processor_|video_preprocessor_)?config\.json
    | (quantize_|quantization_|quant_|hf_quant_)config\.json | configuration\.json
    | quant_model_description(_\w+)?\.json
    | normalizer\.json | _split_meta\.json
    | (modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)\w*\.py
    | (?i:(licen[cs]e|notice|use_policy)(-\w+)?(\.txt|\.md)?)
    """,
    re.VERBOSE,
)


def is_companion(name: str) -> bool:
    """Whether this is one of the small files that travel with the weights."""
    return is_tokenizer_file(name) or is_sentence_file(name) or bool(_COMPANION.fullmatch(name))


def is_sentence_file(name: str) -> bool:
    """Whether it is one that sentence-transformers saves beside the weights."""
    return _SENTENCE_FILE.fullmatch(name) is not None


def mistral_files(names: Collection[str], weights: str | None) -> list[str]:
    """Those of Mistral's own layout, unless the weights are in transformers' layout beside it."""
    if CONFIG in names and not (weights or "").startswith("consolidated"):
        return []
    return [name for name in names if name == PARAMS or _MISTRAL_VOCABULARY.fullmatch(name)]


def is_vocabulary(name: str) -> bool:
    return _VOCABULARY.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    return is_vocabulary(name) or _WITH_VOCABULARY.fullmatch(name) is not None


def is_inside(name: str) -> bool:
    """Whether a file name from an index or from the hub stays inside its checkpoint."""
    parts = name.split("/")
    return name.isprintable() and "\\" not in name and not {"", ".", ".."}.intersection(parts)


def is_pickle(name: str) -> bool:
    return re.fullmatch(_PICKLE, PurePosixPath(name).suffix) is not None


def is_adapter_file(name: str) -> bool:
    return re.fullmatch(_ADAPTER_FILE, name) is not None


def adapter_weights(names: Collection[str]) -> str | None:
    """The adapter's weight file, if these are the files of an adapter."""
    if ADAPTER_CONFIG not in names:
        return None
    return next((name for name in _ADAPTER_WEIGHTS if name in names), None)


def model_weights(names: Collection[str], label: str) -> str | None:
    """The index or the single file that holds the model, if there is one."""
    candidates = sorted(n for n in names if "/" not in n and not _NOT_WEIGHTS.fullmatch(n))
    for pattern in _WEIGHTS:
        matches = [name for name in candidates if pattern.fullmatch(name)]
        found = [name for name in matches if name.endswith(INDEX_SUFFIX)] or matches
        if found and all(_SHARD.fullmatch(name) for name in found):
            raise WeightmillError(
                f"{label} holds shards such as {found[0]}, but not their index (a file whose name "
                f"ends in {INDEX_SUFFIX}). Download or copy it too."
            )
        if len(found) > 1:
            raise WeightmillError(
                f"{label} holds several weight files and no single index of them: "
                f"{', '.join(found[:8])}. Name the one to convert, as in source=FOLDER/{found[0]}."
            )
        if found:
            return found[0]
    return None
