"""adapter_config.json: the fields that shape a LoRA merge, and those that rule one out."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from weightmill.errors import Problems, WeightmillError
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.names import ADAPTER_CONFIG
from weightmill.sources.checkpoints.wrappers import unwrapped
from weightmill.sources.lora import mlx
from weightmill.sources.lora.names import EMBEDDINGS, ENCODER_EMBEDDINGS, bare

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), and use the saved model as the source."

_Test = Callable[[Any], bool]

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
    "layer_replication": "replicated layers",
    "enable_lora": "merged query, key and value factors",
}
# PEFT names its variants like this, so a new one is refused until it is known to be harmless.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_HARMLESS = {"use_rslora", "runtime_config", "eva_config", "loftq_config", "corda_config"}
_HARMLESS |= {"astra_config", "lora_ga_config"}  # what these did shows in init_lora_weights
# The others, such as pissa, olora and loftq, rewrite the base that the factors are added to.
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT's task types that bring a head of their own, and how transformers' classes for them end.
_TASKS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rslora: bool
    fan_in_fan_out: bool
    modules_to_save: tuple[str, ...]
    target_parameters: tuple[str, ...]
    keeps_tie: bool  # ensure_weight_tying
    peft_version: tuple[int, ...]  # major and minor; empty if the adapter doesn't say
    # Rows that were trained, by the end of their module's name. The input embedding's is empty.
    trainable_tokens: Mapping[str, tuple[int, ...]]
    task: str | None  # a value of _TASKS
    from_mlx: bool

    @property
    def remedy(self) -> str:
        return mlx.FUSE if self.from_mlx else MERGE_WITH_PEFT

    def tokens_of(self, module: str) -> tuple[int, ...]:
        named = [
            rows for end, rows in self.trainable_tokens.items() if end and module.endswith(end)
        ]
        if not named and bare(module) in (*EMBEDDINGS, *ENCODER_EMBEDDINGS):
            return self.trainable_tokens.get("", ())
        return named[0] if named else ()

    def rank_of(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, self._matched(module), self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_pattern, self._matched(module), self.alpha)
        return alpha / (math.sqrt(rank) if self.rslora else rank)

    def _matched(self, module: str) -> str:
        """Where a weight is targeted as a parameter, as a router's is, patterns see its name."""
        weight = f"{module}.weight"
        is_parameter = any(f".{weight}".endswith(f".{name}") for name in self.target_parameters)
        return weight if is_parameter else module


def read_fields(adapter: Checkpoint) -> dict[str, Any]:
    if ADAPTER_CONFIG not in adapter.companions:
        raise WeightmillError(
            f"{adapter.label} is not a PEFT adapter: it has no {ADAPTER_CONFIG}. Name the folder "
            "that PEFT's save_pretrained() wrote."
        )
    fields = read_json(adapter.companions[ADAPTER_CONFIG])
    fields = {key: value for key, value in fields.items() if value is not None}
    return mlx.as_peft_fields(fields, adapter.label) if mlx.is_mlx(fields) else fields


def read_lora_config(adapter: Checkpoint) -> LoraConfig:
    fields, problems = read_fields(adapter), Problems()
    where = f"{ADAPTER_CONFIG} of {adapter.label}"
    if fields.get("peft_type") != "LORA":
        raise WeightmillError(
            f"{where} has the peft_type {reprlib.repr(fields.get('peft_type'))}, and only LORA is "
            f"supported. {MERGE_WITH_PEFT}"
        )
    for key, value in fields.items():
        if value and (key in _UNSUPPORTED or (_VARIANT.fullmatch(key) and key not in _HARMLESS)):
            feature = _UNSUPPORTED.get(key, "an unknown variant")
            problems.add(
                f"{where} sets {key} ({feature}), which is not supported. {MERGE_WITH_PEFT}"
            )
    if (init := fields.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        problems.add(
            f"{where} has init_lora_weights={reprlib.repr(init)}, which is not supported: the "
            "factors belong to a base that the initialisation changed. Save the adapter with "
            "PEFT's path_initial_model_for_weight_conversion; or, if the source is that changed "
            "base, set the field to true."
        )

    def checked(key: str, default: Any, is_sound: _Test, wanted: str) -> Any:
        value = fields.get(key, default)
        if not is_sound(value):
            problems.add(f"{where}: {key} must be {wanted}, not {reprlib.repr(value)}.")
            return default
        return value

    def flag(key: str) -> bool:
        return bool(checked(key, False, lambda value: value in (True, False), "true or false"))

    patterns = "a map from regular expressions to"
    version = re.match(r"(\d{1,4})\.(\d{1,4})", str(fields.get("peft_version")))
    tokens = checked("trainable_token_indices", {}, _is_tokens, "lists of distinct token ids")
    tokens = tokens if isinstance(tokens, dict) else {"": tokens}
    config = LoraConfig(
        rank=checked("r", 8, _is_rank, "a positive integer"),
        alpha=checked("lora_alpha", 8, _is_alpha, "a number"),
        rank_pattern=checked("rank_pattern", {}, _patterns_of(_is_rank), f"{patterns} ranks"),
        alpha_pattern=checked("alpha_pattern", {}, _patterns_of(_is_alpha), f"{patterns} numbers"),
        rslora=flag("use_rslora"),
        fan_in_fan_out=flag("fan_in_fan_out"),
        modules_to_save=tuple(checked("modules_to_save", [], _is_names, "a list of names")),
        target_parameters=tuple(checked("target_parameters", [], _is_names, "a list of names")),
        keeps_tie=flag("ensure_weight_tying"),
        peft_version=tuple(map(int, version.groups())) if version else (),
        trainable_tokens={module: tuple(rows) for module, rows in tokens.items() if rows},
        task=_task(fields),
        from_mlx=flag("from_mlx"),
    )
    problems.raise_if_any()
    return config


def _task(fields: Mapping[str, Any]) -> str | None:
    """Without a task_type, PEFT notes the class that was trained."""
    match fields:
        case {"task_type": str(kind)}:
            return _TASKS.get(kind)
        case {"auto_mapping": {"base_model_class": str(name)}}:
            return next((task for task in _TASKS.values() if name.endswith(task)), None)
    return None


def _first_match(patterns: Mapping[str, float], module: str, default: float) -> float:
    for pattern, value in patterns.items():
        if _compiled(pattern).match(module):
            return value
    return patterns.get(module, default)


@cache  # EVA writes a pattern for each module, which is more than re keeps
def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern names whole components at the end of a module's path."""
    return re.compile(rf"(.*\.)?({unwrapped(pattern)})$")


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 32


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_tokens(value: Any) -> bool:
    return all(
        isinstance(rows, list)
        and all(type(row) is int and 0 <= row < 1 << 24 for row in rows)
        and len(set(rows)) == len(rows)
        for rows in (value.values() if isinstance(value, dict) else [value])
    )


def _patterns_of(is_sound: _Test) -> _Test:
    def is_patterns(value: Any) -> bool:
        try:
            return all(_compiled(pattern) and is_sound(entry) for pattern, entry in value.items())
        except (AttributeError, re.error, RecursionError, OverflowError):
            return False

    return is_patterns
