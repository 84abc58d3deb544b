"""Tells the runtime of a quantised checkpoint that the added tensors are not quantised."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError
from weightmill.formats.shards import json_file
from weightmill.losses import refuse
from weightmill.sources.checkpoints import mtp
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS
from weightmill.sources.checkpoints.names import CONFIG

DESCRIPTION = re.compile(r"quant_model_description(_\w+)?\.json")
# The key in a description, and the folder, of msmodelslim's rotation matrices.
OPTIONAL = "optional"
MODELOPT = "hf_quant_config.json"
NOT_CONVERTED = "modules_to_not_convert"
# Each method's list of the modules that it leaves alone.
EXEMPTIONS = {
    "compressed-tensors": "ignore",
    "modelopt": "ignore",
    "bitsandbytes": "llm_int8_skip_modules",
    "quark": "exclude",
    "fp8": NOT_CONVERTED,
    "fbgemm_fp8": NOT_CONVERTED,
    "awq": NOT_CONVERTED,
}
# A checkpoint may also carry a list under another runtime's name, which then needs the same.
_OTHER_LISTS = ("ignore", "ignored_layers", NOT_CONVERTED)


def noted_as_float(
    quantized: Checkpoint, source: Checkpoint, prefixes: tuple[str, ...], added: Collection[str]
) -> dict[str, bytes]:
    """The description and config files that change."""
    files = {}
    for name, path in quantized.companions.items():
        if DESCRIPTION.fullmatch(name):
            kept = {k: v for k, v in read_json(path).items() if not k.startswith(prefixes)}
            files[name] = json_file(kept | dict.fromkeys(sorted(added), "FLOAT"))
    described = bool(files)
    if not described and any(shard.startswith("quant_model_weight") for shard in quantized.shards):
        raise WeightmillError(
            f"{quantized.label} is an msmodelslim checkpoint without its description, "
            "quant_model_description.json or quant_model_description_<type>.json. Copy it there."
        )

    modules = sorted({name.rpartition(".")[0] or name for name in added})
    config = copy.deepcopy(dict(quantized.config))
    if not described:
        for scheme in _schemes(config):
            _exempt(scheme, modules, prefixes, quantized)
    if MODELOPT in quantized.companions:
        document = read_json(quantized.companions[MODELOPT])
        if isinstance(document.get("quantization"), dict):
            _extend(document["quantization"], "exclude_modules", modules)
            files[MODELOPT] = json_file(document)
    if CONFIG in quantized.companions and mtp.mtp_prefixes(source.config, added):
        _restore_count(config, source.config)
    if config != quantized.config:
        files[CONFIG] = json_file(config)
    return files


def needs_optional(quantized: Checkpoint) -> bool:
    paths = [path for name, path in quantized.companions.items() if DESCRIPTION.fullmatch(name)]
    return any(read_json(path).get(OPTIONAL) for path in paths)


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    found = [holder.get(key) for holder in holders for key in CONFIG_KEYS]
    return [scheme for scheme in found if isinstance(scheme, dict)]


def _exempt(
    scheme: dict[str, Any], modules: list[str], prefixes: tuple[str, ...], quantized: Checkpoint
) -> None:
    method = str(scheme.get("quant_method"))
    keys = {key for key in _OTHER_LISTS if isinstance(scheme.get(key), list)}
    if method in EXEMPTIONS:
        keys.add(EXEMPTIONS[method])
    if method == "gptq":  # whose rules are patterns, of which the first that matches counts
        skipped: dict[str, Any] = {f"-:{re.escape(prefix)}": {} for prefix in prefixes}
        rules = scheme.get("dynamic")
        scheme["dynamic"] = skipped | (rules if isinstance(rules, dict) else {})
    elif not keys and "quant_method" in scheme:
        refuse(
            "runtime_limits",
            f"weightmill knows no list of unquantised modules for quant_method {method}, so a "
            "runtime would take the added layers to be quantised.",
        )
    head = quantized.tensors.get("lm_head.weight")
    for key in sorted(keys):
        # transformers leaves lm_head alone only while there is no list.
        implied = key != "ignore" and scheme.get(key) is None
        if implied and (head is None or head.dtype in FLOATS):
            scheme[key] = ["lm_head"]
        _extend(scheme, key, modules)


def _extend(scheme: dict[str, Any], key: str, modules: list[str]) -> None:
    listed = scheme.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
        raise WeightmillError(
            f"{key} in the quantised checkpoint's config must be a list of module names."
        )
    known = set(listed)
    scheme[key] = [*listed, *(module for module in modules if module not in known)]


def _restore_count(config: dict[str, Any], original: Mapping[str, Any]) -> None:
    """A quantiser that drops the layers may zero their count, and no runtime would load them."""
    if mtp.declared_mtp_layers(config):
        return
    nested = config.get("text_config")
    for ours, theirs in ((config, original), (nested, mtp.text_config(original))):
        if isinstance(ours, dict):
            ours.update({key: theirs[key] for key in mtp.COUNT_KEYS if theirs.get(key)})
