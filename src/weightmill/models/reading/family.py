"""What a family's file declares: a config reader, and where its tensors come from and go."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from weightmill.models.gguf.names import Architecture
from weightmill.models.reading.fields import Fields

if TYPE_CHECKING:
    from weightmill.models.gguf.draft import Draft

Config = TypeVar("Config")

ACTIVATIONS: Mapping[str, Literal["silu", "gelu_tanh", "gelu", "relu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}


@dataclass(frozen=True)
class Saved:
    """Where a checkpoint keeps a canonical tensor, when a plain name does not say it."""

    module: str
    part: int = 0  # which of `parts` runs of outputs, in a fused matrix
    parts: int = 1
    stacked: bool = False  # the experts lie along a first axis
    transposed: bool = False  # saved (in, out)
    qkv: bool = False  # the runs are as long as Q, K and V, and otherwise equal
    less_one: bool = False  # a norm that multiplies by 1 + w


# By role (see anatomy.Slot), the module that holds the tensor, before ".weight" or ".bias". A tuple
# lists the spellings that exist. {layer} and {expert} stand for numbers.
Names = Mapping[str, str | Saved | tuple[str | Saved, ...]]


@dataclass(frozen=True)
class Family(Generic[Config]):
    """A family with `names` offers the decoder view, and its config is a `DecoderConfig`.

    An `Architecture` puts that view into a GGUF file, to which `place` may then add. Any other
    family gives the architecture's name, and its `place` writes all the fields and tensors.
    """

    title: str
    read_config: Callable[[Fields], Config]
    defaults: Mapping[str, Any]  # what transformers takes an absent field to be
    names: Names = field(default_factory=dict)
    prefix: str = "model."  # checkpoints come with and without it
    ignored: tuple[str, ...] = ("rotary_emb.inv_freq",)  # endings of buffers that are no weights
    architecture: Architecture | str | None = None  # llama.cpp's
    place: Callable[[Config, "Draft"], None] | None = None
    harmless: tuple[str, ...] = ()  # keys of config.json that do not change what it computes
    tasks: tuple[str, ...] = ("generate",)  # the first is the default


def expert_names(block: str, gate: str, up: str, down: str) -> Names:
    """Gated experts under `block`: separate, fused as in transformers 5, or stacked."""

    def spellings(separate: str, usual: str, fused: Saved) -> tuple[str | Saved, ...]:
        return (
            f"{block}.experts.{{expert}}.{separate}",
            fused,
            Saved(f"{block}.experts.{separate}", stacked=True),
            Saved(f"{block}.switch_mlp.{usual}", stacked=True),
        )

    gate_up = f"{block}.experts.gate_up_proj"
    return {
        "moe.exp.wg": spellings(gate, "gate_proj", Saved(gate_up, 0, 2, stacked=True)),
        "moe.exp.w1": spellings(up, "up_proj", Saved(gate_up, 1, 2, stacked=True)),
        "moe.exp.w2": spellings(
            down, "down_proj", Saved(f"{block}.experts.down_proj", stacked=True)
        ),
    }


def spellings_of(names: Names, role: str) -> tuple[Saved, ...]:
    entry = names.get(role, ())
    listed = entry if isinstance(entry, tuple) else (entry,)
    return tuple(Saved(item) if isinstance(item, str) else item for item in listed)


def either(*tables: Names) -> Names:
    """A table that accepts the spellings of all these, and prefers the earlier ones."""
    roles = dict.fromkeys(role for table in tables for role in table)
    return {
        role: tuple(saved for table in tables for saved in spellings_of(table, role))
        for role in roles
    }
