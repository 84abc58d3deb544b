"""What the table of a projector holds, and the fields that every vision tower has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import ACTIVATIONS
from weightmill.models.reading.fields import MOST_LAYERS, Fields, shown
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.tensor import Tensor

CHANNELS = 3
CLIP_PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class Source:
    config: Fields  # the whole config.json
    vision: Fields
    processor: Fields  # processor_config.json
    images: Fields  # the image processor's
    width: int  # of the text model
    embedding: Callable[[], tuple[Tensor, Vocabulary]]  # the text model's


@dataclass(frozen=True)
class Projector:
    title: str
    place: Callable[[Draft, Source], None]
    modules: tuple[str, ...]  # that it is made of, with or without "model." before them
    defaults: Mapping[str, Any]  # what transformers takes an absent key of vision_config to be
    width: int  # and the text model's hidden_size
    images: Mapping[str, Any] = field(default_factory=dict)  # the published image processor's keys
    harmless: tuple[str, ...] = ()  # keys of vision_config that do not change what it computes
    prefixes: tuple[str, ...] = ()  # which `place` leaves out of names
    newer: bool = False  # whether build 9222 lacks it, or computes something else


@dataclass(frozen=True)
class Tower:
    n_layer: int
    d_model: int
    n_head: int
    d_ff: int
    patch: int

    @property
    def up_and_down(self) -> tuple[str, str]:
        """Old files had these names swapped, and for the kinds of projector of that time llama.cpp
        takes square matrices for such a file's.
        """
        return ("ffn_down", "ffn_up") if self.d_ff == self.d_model else ("ffn_up", "ffn_down")


def add_tower(file: Draft, vision: Fields, image_size: int, norm_eps: float) -> Tower:
    tower = Tower(
        n_layer=vision.size(vision.spelled("depth", "num_hidden_layers"), most=MOST_LAYERS),
        d_model=vision.size("hidden_size"),
        n_head=vision.size(vision.spelled("num_heads", "num_attention_heads")),
        d_ff=vision.size("intermediate_size"),
        patch=vision.size("patch_size", most=MOST_LAYERS),
    )
    channels = vision.spelled("in_channels", "in_chans", "num_channels")
    vision.size(channels, CHANNELS, least=CHANNELS, most=CHANNELS)
    vision.require(tower.d_model % tower.n_head == 0, "hidden_size must divide among the heads")
    activation = vision.choice(vision.spelled("hidden_activation", "hidden_act"), ACTIVATIONS)
    vision.problems.raise_if_any()
    if activation == "relu":
        file.refuse("the activation relu")
    add_sizes(file, tower, image_size, norm_eps)
    file.writer.add_bool("clip.use_silu" if activation == "silu" else "clip.use_gelu", True)
    return tower


def add_sizes(file: Draft, tower: Tower, image_size: int, norm_eps: float) -> None:
    writer = file.writer
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_image_size(image_size)
    writer.add_vision_patch_size(tower.patch)
    writer.add_vision_embedding_length(tower.d_model)
    writer.add_vision_feed_forward_length(tower.d_ff)
    writer.add_vision_block_count(tower.n_layer)
    writer.add_vision_head_count(tower.n_head)
    writer.add_vision_attention_layernorm_eps(norm_eps)


def built_in(fields: Fields, **values: Any) -> None:
    """llama.cpp reads no field for these keys. Each has its value here if it is absent."""
    for key, value in values.items():
        if fields.given(key) and fields.get(key) != value:
            fields.unsupported(
                f"{key} is {shown(fields.get(key))}, and llama.cpp always takes {shown(value)}."
            )


def built_in_rope(vision: Fields, theta: float) -> None:
    rope = vision.section("rope_parameters")
    rope.choice("rope_type", dict.fromkeys(("default", "axial")), "axial")
    for fields in (vision, rope):
        built_in(fields, rope_theta=theta)
