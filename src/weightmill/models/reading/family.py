"""A family's table: its config keys, its tensors, and what each runtime makes of them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from weightmill.models.decoder.model import Rope
from weightmill.models.reading.rows import Weight
from weightmill.tensors.recipes.tensor import Tensor

Config: TypeAlias = Any  # `reading.config.Config`, which is made from a table
Rows: TypeAlias = Iterable[Weight]
Values: TypeAlias = Mapping[str, Any]
# Each key completes "it cannot have", and its value says whether this model has that.
Limits: TypeAlias = Mapping[str, object]

ACTIVATIONS: Mapping[str, Literal["silu", "gelu_tanh", "gelu", "relu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}
GELU = ("gelu_tanh", "gelu")  # They differ by less than 0.0005, and each runtime has one of them.
NEVER = "(?!)"


def _none(_: Config) -> Values:
    return {}


@dataclass(frozen=True)
class Graph:
    """One of llama.cpp's architectures. The defaults are those of a plain decoder."""

    name: str
    # By key, without the architecture, in the file's order. An int is a uint32 and a float a
    # float32, and None is left out. The default is `gguf.fields.decoder`.
    fields: Callable[[Config], Values] | None = None
    newer: bool = False  # whether build 9222 lacks it
    both_ways: "Graph | None" = None  # the one for a model that is not causal, if another
    adjacent_pairs: bool = False  # its rotary pairs are (2i, 2i + 1), so Q and K are permuted
    fused: tuple[str, ...] = ()  # QKV and GATE_UP, if a family with the decoder view has them
    rope: Callable[[Config], Rope] | None = None  # what it is told, if not the model's
    # Its attention scale, if the queries' weights are to make up for a model's other one.
    attention_scale: Callable[[Config], float] | None = None

    # What it can compute. Anything else is refused.
    activations: tuple[str, ...] = ("silu",)
    biases: bool = False  # adds those in `Config.biases`
    any_head_size: bool = True
    head: Literal["optional", "always", "never"] = "optional"  # or it uses the embedding
    rope_factors: bool = False  # reads rope_freqs, and so has any scaling
    windows: Literal["none", "periodic", "any"] = "none"  # periodic: all layers but every n-th
    multipliers: bool = False  # reads those of attention, embedding, residual and logits
    dense_layers: bool = False  # before those with experts
    renormalises: bool | None = True  # the chosen experts' weights; None if a field says
    limits: Callable[[Config], Limits] = _none


@dataclass(frozen=True)
class Port:
    """A family as mlx-lm 0.32 has it. Patterns are sought in names without the family's prefix."""

    # A tensor has the first spelling of its row, and its saved values, but for these.
    head: Literal["config", "always", "never", "saved"] = "config"  # when there is one
    outer: str = "language_model."  # before all names, in a multimodal model
    prefix: str = "model."  # before all but lm_head
    renames: tuple[tuple[str, str], ...] = ()
    experts: str = "switch_mlp"  # the module of the stacks
    plus_one: bool = False  # norms that multiply by 1 + w hold the sum
    like_gguf: Mapping[str, str] = field(default_factory=dict)  # its module for llama.cpp's tensor
    is_reversible: bool = True  # False if those have other values than the saved ones
    unquantised: str = NEVER  # matrices of modules that MLX cannot quantise
    eight_bits: str = NEVER  # modules that have 8 bits in groups of 64, whatever is asked for
    uncast: str = NEVER  # tensors that keep their type, whatever config.json says
    model_type: str | None = None  # if it has a class only for the multimodal model
    needs_nesting: bool = False  # and that class needs a text_config
    known_as: str | None = None  # its model_type for this one, where that is not nested

    # What it can compute. Anything else is refused.
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("linear", "llama3", "yarn", "longrope")
    biases: tuple[bool, ...] = (False, True)  # whether attention may lack them, or have them
    any_head_size: bool = True
    has_windows: bool = False
    # With YaRN's truncate=false, which mlx-lm ignores. Such a folder is right, and builds.
    is_published_untruncated: bool = False
    limits: Callable[[Config], Limits] = _none

    # How it reads config.json, which gains the family's defaults and the usual resolved values.
    rope_keys: Literal["rope_scaling", "either", "own"] = "rope_scaling"  # or rope_parameters too
    config: Callable[[Config], Values] = _none  # other values, under its keys
    assumes: Values = field(default_factory=dict)  # where it needs no key to be right
    needs: Values = field(default_factory=dict)  # with transformers' default for each
    unread: tuple[str, ...] = ()  # among those that it would gain

    def name_of(self, saved: str, gguf: str) -> str:
        """Its name, without the prefix, for the row that has these two."""
        if gguf in self.like_gguf:
            saved = re.sub(r"(?<=\d\.).*", f"{self.like_gguf[gguf]}.weight", saved)
        for pattern, replacement in self.renames:
            saved = re.sub(pattern, replacement, saved)
        return saved.replace(".experts.", f".{self.experts}.")


@dataclass(frozen=True)
class Family:
    """Everything about one model_type. Modules are named without `prefix` and ".weight"."""

    title: str
    defaults: Values = field(default_factory=dict)  # what transformers takes an absent key to be
    # The attributes of `Config` that are no plain keys: each a value, or a function of the Config.
    config: Values = field(default_factory=dict)
    fixed: Values = field(default_factory=dict)  # keys that are supported with one value only
    harmless: tuple[str, ...] = ()  # patterns of keys that do not change what the model computes

    tensors: Callable[[Config], Rows] = lambda _: ()  # in the order of a GGUF file
    layer: Callable[[Config, int], Rows] = lambda _, __: ()  # for `parts.stack.layers`
    prefix: str = "model."  # checkpoints come with and without it
    embedding: str = "embed_tokens"
    head: tuple[str, ...] = ("lm_head",)  # its spellings; none in an encoder
    copies: tuple[str, ...] = ()  # other names under which the embedding may be saved too
    in_out: Literal["linears"] | None = None  # if it saves those (in, out)
    # Its makers' words, each of whole steps of a name, with transformers', which the rows have.
    renames: Mapping[str, str] = field(default_factory=dict)
    # A saved tensor under the names that an adapter's need, if transformers renames it on loading.
    as_trained: Callable[[str, Tensor, Collection[str]], Mapping[str, Tensor]] | None = None
    ignored: tuple[str, ...] = ("rotary_emb.inv_freq",)  # endings of buffers that are no weights
    tasks: tuple[str, ...] = ("generate", "embed")  # the first is the default
    computed_as: str | None = None  # the model_type that computes it, if transformers lacks its own

    gguf: Graph | Callable[[Config], Graph] | None = None
    mlx: Port | None = None
    view: bool | Callable[[Config], bool] = False  # whether `DecoderConfig` says all it computes

    def graph(self, c: Config) -> Graph | None:
        graph = self.gguf(c) if callable(self.gguf) else self.gguf
        return graph.both_ways if graph and graph.both_ways and not c.causal else graph

    def but(self, title: str, **changes: Any) -> "Family":
        """A relative, whose keys add to these. It reaches only the runtimes that it names."""
        added = {
            name: {**getattr(self, name), **changes.get(name, {})}
            for name in ("defaults", "config", "fixed")
        }
        harmless = (*self.harmless, *changes.get("harmless", ()))
        plain = replace(self, title=title, gguf=None, mlx=None, view=False)
        return replace(plain, **{**changes, **added, "harmless": harmless})
