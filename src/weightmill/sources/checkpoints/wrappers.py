"""The names that a model's tensors have without the wrappers and extra heads of its training."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from weightmill.errors import WeightmillError

# What `Cleaning.left_out` may hold.
VALUE_HEAD, FACTORS, BASE, OTHER_ADAPTERS = "value head", "factors", "base", "other adapters"

Value = TypeVar("Value")
Step = Callable[[str], str | None]  # None leaves the tensor out

# Of torch.compile, FSDP, activation checkpointing, Lightning and Opacus, around any module.
_WRAPPERS = (
    "_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module"
    "|_forward_module|_original_module|_module"
)
_ANYWHERE = re.compile(rf"(?<![^.])(?:{_WRAPPERS}|module)\.")
_OUTERMOST = re.compile(rf"^(?:(?:{_WRAPPERS}|module)\.)+|(?<![^.])(?:{_WRAPPERS})\.")
# Of Transformer Engine, and of torch's AveragedModel.
_BOOKKEEPING = re.compile(r"(.*\.)?_extra_state|n_averaged")
_TRL_HEAD = re.compile(r"(.*\.)?v_head\.summary\.(weight|bias)")
_VALUE_HEAD = re.compile(r"(\D*\.)?(v_head|value_head)\..*")
_TRL = re.compile(r"^(?:pretrained_model|policy)\.")

_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<kind>lora_(?:embedding_)?[AB]|lora_magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight|\.bias)?"
)
_OF_AN_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)(?=\.|$)")
_FROZEN = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")
_PEFT_MODEL = re.compile(r"^(?:.*\.)?base_model\.model\.")

_BODIES = {"model", "transformer"}
_HEADS = {"lm_head", "embed_out", "proj_out", "score", "classifier", "cls"}
_TEXT_MODELS = {"language_model", "text_model"}
_TEXT = "model.language_model."
_TOWERS = r"visual|vision_\w+|audio_tower|multi_modal_projector|embed_vision|embed_audio"
_MISPLACED = (
    (
        re.compile(r"^((?:model\.)??)((?:model|language_model|text_model|transformer)\.)\2+"),
        r"\1\2",
    ),
    (re.compile(r"^model\.(?:model\.|language_model\.)*language_model\.(?:model\.)*"), _TEXT),
    (re.compile(rf"^model\.language_model\.(?=(?:{_TOWERS})\.)"), "model."),
    (re.compile(r"^(?:model|transformer)\.(?:language_model\.)?(?=lm_head\.)"), ""),
)
_MARKS = ("module.", "_orig_mod.", "_extra_state", "v_head.", "value_head.", "n_averaged")


@dataclass
class Cleaning:
    """Gives each saved name its plain form."""

    steps: list[Step] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # a saved name of each kind

    def plain(self, name: str) -> str | None:
        for step in self.steps:
            if (changed := step(name)) is None:
                return None
            name = changed
        return name

    def renamed(self, saved: Mapping[str, Value], label: str) -> dict[str, Value]:
        if not self.steps:
            return dict(saved)
        found: dict[str, Value] = {}
        for name, value in saved.items():
            if (plain := self.plain(name)) in found:
                raise WeightmillError(f"{label} holds {plain} twice, once as {name}. Remove one.")
            if plain is not None:
                found[plain] = value
        return found

    def add(self, step: Step, names: Collection[str]) -> list[str]:
        """The names after this step, which is kept only if it changes one."""
        after = [step(name) for name in names]
        if after != list(names):
            self.steps.append(step)
        return [name for name in after if name is not None]

    def leave_out(self, kind: str, test: Callable[[str], object], names: list[str]) -> list[str]:
        if (first := next(filter(test, names), None)) is None:
            return names
        self.left_out[kind] = first
        return self.add(lambda name: None if test(name) else name, names)


def cleaning_of(
    saved: Collection[str], config: Mapping[str, Any], *, as_base: bool, may_hold_both: bool
) -> Cleaning:
    """Where a state dict holds a model with its adapter, `as_base` picks the model."""
    cleaning, names = Cleaning(), list(saved)
    # A model with code of its own may use any name, so less is taken for a wrapper's.
    has_code = "auto_map" in config
    text = "\n" + "\n".join(names)  # to look at all at once, since nearly all are plain
    if any(mark in text for mark in _MARKS):
        is_language = "vocab_size" in config or "text_config" in config or ".lora_" in text
        wrappers = _ANYWHERE if is_language and not has_code else _OUTERMOST
        names = cleaning.add(lambda n: None if _BOOKKEEPING.fullmatch(n) else n, names)
        names = cleaning.add(lambda name: wrappers.sub("", name), names)
        head = _TRL_HEAD if has_code else _VALUE_HEAD
        names = cleaning.leave_out(VALUE_HEAD, head.fullmatch, names)
    if any(name.startswith("policy.") for name in names):
        names = cleaning.leave_out(VALUE_HEAD, lambda n: n.startswith("value_model."), names)
    if all(map(_TRL.match, names)):
        names = cleaning.add(lambda name: _TRL.sub("", name), names)

    factors = list(filter(None, map(_FACTOR.fullmatch, names))) if ".lora_" in text else []
    is_whole = may_hold_both and _has_their_weights(factors, names)
    if not as_base and ".lora_" in text:
        names = _one_adapter(cleaning, factors, names)
        if is_whole and config:
            cleaning.leave_out(BASE, lambda name: not _OF_AN_ADAPTER.search(name), names)
        return cleaning
    if factors and has_code and not all(map(_PEFT_MODEL.match, names)):
        return cleaning
    if factors:
        names = cleaning.leave_out(FACTORS, _OF_AN_ADAPTER.search if is_whole else bool, names)
    if ".base_layer." in text or "original_module." in text or ".modules_to_save." in text:
        names = _without_peft_layers(cleaning, names)
    if all(map(_PEFT_MODEL.match, names)):
        names = cleaning.add(lambda name: _PEFT_MODEL.sub("", name), names)
    if holder := _holder(names, has_code):
        names = cleaning.add(lambda name: name.removeprefix(holder), names)
    if not has_code:
        _mend_prefixes(cleaning, names)
    return cleaning


def unwrapped(name: str) -> str:
    return _ANYWHERE.sub("", name)


def has_factors(names: Collection[str]) -> bool:
    return any(".lora_" in name and _FACTOR.fullmatch(name) for name in names)


def _has_their_weights(factors: list[re.Match[str]], names: list[str]) -> bool:
    if not factors:
        return False
    frozen = (_FROZEN.sub("", name) for name in names if not _OF_AN_ADAPTER.search(name))
    modules = {name.rpartition(".")[0] for name in frozen}
    return all(_FROZEN.sub("", f"{each['module']}.")[:-1] in modules for each in factors)


def _one_adapter(cleaning: Cleaning, factors: list[re.Match[str]], names: list[str]) -> list[str]:
    """A state dict names each adapter. PEFT's own files hold one, without its name."""
    adapters = sorted({each["adapter"] for each in factors} - {None})
    if not adapters:
        return names
    if len(adapters) > 1 and "default" not in adapters:
        raise WeightmillError(
            f"The weights hold the adapters {', '.join(adapters[:8])}, and nothing says which is "
            "meant. Save one with PEFT's save_pretrained(..., selected_adapters=[NAME])."
        )
    own = "default" if "default" in adapters else adapters[0]

    def named(choices: Collection[str]) -> re.Pattern[str]:
        either = "|".join(map(re.escape, choices))
        return re.compile(rf"({_OF_AN_ADAPTER.pattern})\.(?:{either})(?=\.|$)")

    if others := set(adapters) - {own}:
        names = cleaning.leave_out(OTHER_ADAPTERS, named(others).search, names)
    pattern = named([own])
    return cleaning.add(lambda name: pattern.sub(r"\1", name), names)


def _without_peft_layers(cleaning: Cleaning, names: list[str]) -> list[str]:
    """A copy that was trained counts, and not the frozen module beside it."""
    copy = re.compile(r"\.modules_to_save(?:\.(?!weight$|bias$)[^.]+)?(?=\.)")
    copied = {name.partition(".modules_to_save.")[0] for name in names if copy.search(name)}

    def step(name: str) -> str | None:
        module, found, _ = name.partition(".original_module.")
        return None if found and module in copied else _FROZEN.sub("", copy.sub("", name))

    return cleaning.add(step, names)


def _holder(names: list[str], has_code: bool) -> str:
    """The attributes under which another module, such as Lightning's, held the whole model."""
    first, last = (end(names, default="").split(".")[:-1] for end in (min, max))
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    common = [step for step, _ in shared]
    for count in range(len(common), 0, -1):
        start = ".".join(common[:count]) + "."
        tops = {name[len(start) :].partition(".")[0] for name in names}
        if has_code:
            is_model = len(tops) == 2 and "lm_head" in tops and bool(tops & _BODIES)
        else:
            is_body = bool(tops & {"layers", "h", *_TEXT_MODELS}) and common[count - 1] in _BODIES
            is_model = tops <= _BODIES or (bool(tops & _HEADS) and len(tops) > 1 and not is_body)
        if is_model and common[count - 1] not in _TEXT_MODELS:
            return start
    return ""


def _mend_prefixes(cleaning: Cleaning, names: list[str]) -> None:
    # Names that begin alike fare alike, and a large model has few such beginnings.
    starts = {".".join(name.split(".", 4)[:4]) + "." for name in names}

    def step(name: str) -> str:
        for pattern, replacement in _MISPLACED:
            name = pattern.sub(replacement, name)
        return name

    if any(step(start) != start for start in starts):
        cleaning.add(step, names)
