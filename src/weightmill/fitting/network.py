"""A decoder as transformers computes it, whose layers hold weights only while they run."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from weightmill.dtypes import FLOATS, NUMPY
from weightmill.errors import WeightmillError
from weightmill.models.reading.registry import for_transformers
from weightmill.models.reading.wrapper import TEXT_PREFIXES
from weightmill.tensors.recipes.tensor import Tensor

ENDS = -1  # as the number of a layer: all that lies outside the layers
Weights = dict[str, torch.Tensor]  # by transformers' names

# These would have transformers fetch code, or expect packed weights.


class Network:
    def __init__(self, config: Mapping[str, Any], saved: Mapping[str, Tensor], device: str) -> None:
        self.device = _device(device)
        self.model = _empty_model(config, _fastest_type(self.device))
        self.body, self.layers = _body_and_layers(self.model)
        paths = {module: f"{name}." for name, module in self.model.named_modules()}
        self._prefix, self._body_prefix = paths[self.layers], paths[self.body]
        self.missing: set[str] = set()  # from the layers that have been read
        self._empty: Weights = self.model.state_dict(keep_vars=True)
        self._saved = saved
        self._origins = self._find_origins()
        self._compute_buffers()

    @property
    def numbers(self) -> list[int]:
        return [ENDS, *range(len(self.layers))]

    def nbytes(self, number: int) -> int:
        """Of a layer's weights in the source."""
        origins = self._origins[number].values()
        return sum(self._saved[key].nbytes for _, keys in origins for key, _ in keys)

    def read(self, number: int) -> Weights:
        """A layer's weights, by transformers' own renamings, stackings and splits."""
        weights: Weights = {}
        for name, (transform, keys) in self._origins[number].items():
            conversion = copy.deepcopy(transform)
            for key, pattern in keys:
                read = partial(_read, self._saved[key], self._empty[name].dtype)
                conversion.add_tensor(name, key, pattern, read)
            made = conversion.convert(name, model=self.model, config=self.model.config)
            for target, value in made.items():
                tensor = value[0] if isinstance(value, list) else value
                weights[target] = self._placed(target, tensor)
        by_identity = {id(self._empty[name]): tensor for name, tensor in weights.items()}
        for name, empty in self._empty.items():
            if name not in weights and id(empty) in by_identity:  # a tied head
                weights[name] = by_identity[id(empty)]
            elif name not in weights and self._number(name) == number:
                # A model may declare what it never uses. If it does use it, that must show.
                value = torch.nan if empty.is_floating_point() else 0
                filler = torch.full((), value, dtype=empty.dtype, device=self.device)
                weights[name] = filler.expand(empty.shape)
                if name.startswith(self._body_prefix):
                    self.missing.add(name)
        return weights

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[None]:
        self._assign(weights)
        try:
            yield
        finally:
            self._assign({name: self._empty[name] for name in weights})

    def _assign(self, weights: Weights) -> None:
        for name, tensor in weights.items():
            path, _, own = name.rpartition(".")
            module = self.model.get_submodule(path)
            (module._parameters if own in module._parameters else module._buffers)[own] = tensor

    def _placed(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """In memory of its own, by which a product with it is recognised."""
        shape = self._empty[name].shape
        if tensor.numel() != shape.numel():
            raise WeightmillError(
                f"transformers wants {name} in the shape {tuple(shape)}, and the source has it as "
                f"{tuple(tensor.shape)}."
            )
        is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous()
        whole = tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)
        return whole.view(shape).to(self.device)

    def _number(self, name: str) -> int:
        inside = name.removeprefix(self._prefix)
        return ENDS if inside == name else int(inside.partition(".")[0])

    def _in_body(self, key: str) -> str:
        """Trainers nest a text model under several prefixes."""
        prefix = next((each for each in TEXT_PREFIXES if key.startswith(each)), None)
        return key if prefix is None else self._body_prefix + key.removeprefix(prefix)

    def _find_origins(self) -> dict[int, dict[str, tuple[Any, list[tuple[str, str]]]]]:
        """For each weight of each layer, what converts it and from which of the saved tensors."""
        transforms = get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        # Such as a vision tower, which text does not reach.
        idle = tuple(
            f"{name}."
            for name, module in self.model.named_modules()
            if isinstance(module, transformers.PreTrainedModel)
            and not self._prefix.startswith(name)
        )
        origins: dict[int, dict[str, Any]] = defaultdict(dict)
        prefix = self.model.base_model_prefix
        for key in sorted(self._saved, key=_in_counting_order):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._empty)
            if name not in self._empty:
                name, pattern = rename_source_key(key, [], [], prefix, self._empty)
            if name not in self._empty:
                name, pattern = rename_source_key(self._in_body(key), renamings, converters)
            if name in self._empty and not name.startswith(idle):
                transform = by_pattern[pattern] if pattern else WeightRenaming(key, name)
                _, keys = origins[self._number(name)].setdefault(name, (transform, []))
                keys.append((key, pattern or key))
        return origins

    def _compute_buffers(self) -> None:
        """Those that no checkpoint holds, such as RoPE's frequencies."""
        buffers = dict(self.model.named_non_persistent_buffers())
        self._assign({name: torch.zeros_like(b, device=self.device) for name, b in buffers.items()})
        self.model.initialize_weights()


def _body_and_layers(model: Any) -> tuple[Any, torch.nn.ModuleList]:
    """The body is the innermost model around the layers. Llama 4's decoder has a head too."""
    modules = list(model.get_decoder().modules())
    lists = [each for each in modules if isinstance(each, torch.nn.ModuleList)]
    layers = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
    models = (each for each in reversed(modules) if isinstance(each, transformers.PreTrainedModel))
    return next((each for each in models if layers in each.modules()), modules[0]), layers


def _in_counting_order(key: str) -> list[str]:
    return [word.rjust(12) if word.isdigit() else word for word in key.split(".")]


def _read(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    whole = torch.empty(tensor.size, dtype=dtype)
    start = 0
    for chunk in tensor.chunks():
        if chunk.dtype == NUMPY["BF16"]:
            values = torch.tensor(chunk.view(np.int16)).view(torch.bfloat16)
        else:
            values = torch.tensor(chunk.astype(np.float32) if tensor.dtype in FLOATS else chunk)
        whole[start : start + chunk.size] = values.view(-1)
        start += chunk.size
    return whole.view(tensor.shape)


def _device(name: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # A device such as meta holds no values.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise WeightmillError(f"torch cannot compute on device={name}: {cause:.200}") from None


def _fastest_type(device: torch.device) -> torch.dtype:
    """The rounding of bfloat16 is far below what a sample of text leaves uncertain."""
    if device.type == "cpu":
        is_native = torch.cpu._is_avx512_bf16_supported()
    else:
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if is_native else torch.float32


def _empty_model(saved: Mapping[str, Any], dtype: torch.dtype) -> Any:
    saved = for_transformers(saved)
    kind = saved.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise WeightmillError(
            f"Statistics are measured in transformers, which has no model of the type {kind!r}. "
            "Upgrade it, or choose a named type such as q4_k_m."
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(saved)
    auto: Any = transformers.AutoModelForCausalLM
    # Some text models are listed only among those that take pictures.
    sees = config.sub_configs or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if sees and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = auto.from_config(
            config, dtype=dtype, experts_implementation="eager", trust_remote_code=False
        )
    return model.eval().requires_grad_(False)
