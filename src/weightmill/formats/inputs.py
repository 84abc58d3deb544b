"""The inputs of one model, opened when a format asks for them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightmill import losses
from weightmill.errors import WeightmillError, warn
from weightmill.models.heads.by_name import with_deciding_card
from weightmill.settings import Settings
from weightmill.sources.checkpoints import wrappers
from weightmill.sources.checkpoints.checkpoint import Checkpoint, DamagedShards, is_consolidated
from weightmill.sources.checkpoints.names import ADAPTER_CONFIG, adapter_weights
from weightmill.sources.checkpoints.open import Wanted, open_checkpoint, with_file
from weightmill.sources.checkpoints.packings.fp4 import with_blocks_widened
from weightmill.sources.checkpoints.packings.unpack import CODES
from weightmill.sources.checkpoints.plain import plain_weights
from weightmill.sources.hub.records import doubt
from weightmill.sources.lora.adapter import adapted
from weightmill.sources.lora.base import base_of, is_adapter
from weightmill.sources.lora.ends import Traits
from weightmill.sources.tokenizers import overrides
from weightmill.store.cache import Cache
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import transpose

if TYPE_CHECKING:
    from weightmill.models.decoder.model import Decoder


def _traits(config: Mapping[str, Any]) -> Traits:
    from weightmill.models.reading.traits import traits_of

    return traits_of(config)


def _is_turned(tensor: Tensor) -> bool:
    """Whether it may be a convolution with its channels last, as MLX has them."""
    return len(tensor.shape) == 3 and tensor.shape[0] > tensor.shape[1] > tensor.shape[2] == 1


class Sources:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.opened: dict[str, Checkpoint] = {}  # by role: source, adapter or quantized
        if settings.chat_template is not None:
            self.opened["chat_template"] = overrides.template_input(settings.chat_template)
        self._pins = Cache(Path(settings.cache_dir)).pins
        self._adapted: set[Tensor] = set()

    @cached_property
    def source(self) -> Checkpoint:
        base = self._open("source", *self._base)
        if base.pap:
            from weightmill.formats.pap.file import parse

            self.opened["source"] = replace(base, header_digest=parse(base.pap).header_digest)
            return base
        source = base if self.adapter is None else adapted(base, self.adapter, _traits(base.config))
        return overrides.with_chat(source, base, self.adapter, self.settings)

    @cached_property
    def base_files(self) -> Checkpoint:
        """The config and the small files of the model that is adapted. It may lack its weights."""
        source, revision = self._base
        base = open_checkpoint(
            source, revision=revision, pins=self._pins, as_base=True, with_weights=False
        )
        self.opened.setdefault("source", base)
        return base

    def subset(self, wanted: Wanted) -> Checkpoint:
        """The source with only the shards that hold the wanted tensors."""
        return self._open("source", *self._base, wanted)

    @cached_property
    def quantized(self) -> Checkpoint:
        if self.settings.quantized is None:
            raise WeightmillError(
                "merged adds the source's MTP layers to a quantised checkpoint. Name that "
                "checkpoint with --config quantized=PATH."
            )
        return self._open("quantized", self.settings.quantized, self.settings.quantized_revision)

    @cached_property
    def adapter(self) -> Checkpoint | None:
        settings = self.settings
        if self._source_is_adapter:
            if settings.adapter not in (None, settings.source):
                raise WeightmillError(
                    f"source={settings.source} is itself an adapter, and adapter= names a second. "
                    "Merge one into output/bf16, then use that folder as the source."
                )
            return self._open("adapter", settings.source, settings.revision)
        if settings.adapter is None:
            return None
        return self._open("adapter", settings.adapter, settings.adapter_revision)

    def file(self, name: str, role: str = "source") -> Path | None:
        """A file of the source or the adapter that few targets read, such as the model card.

        From now on it is watched, and recorded in the provenance. None if there is no such file.
        """
        if getattr(self, role) is None or name not in self.opened[role].listing:
            return None
        self.opened[role] = with_file(self.opened[role], name)
        return self.opened[role].companions.get(name)

    def doubt_headers(self) -> None:
        """After a refusal, which may have come of a header that the hub sent wrong."""
        for checkpoint in self.opened.values():
            if checkpoint.hub:
                doubt(checkpoint.hub, checkpoint.remote.values())

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """The tensors that the model computes with: widened, and with the adapter merged."""
        tensors = self._restored(checkpoint, plain_weights(checkpoint))
        if self.adapter is None:
            return tensors
        if any(".experts." in name for name in self.adapter.tensors):
            tensors = with_blocks_widened(tensors)
        if is_consolidated(checkpoint):
            from weightmill.models.reading.registry import own_layout

            merged = own_layout().with_adapter(checkpoint, tensors, self.adapter)
        else:
            from weightmill.models.reading.traits import with_adapter

            merged = with_adapter(tensors, self.opened["source"].config, self.adapter)
        self._adapted.update(each for name, each in merged.items() if each is not tensors.get(name))
        return merged

    def _restored(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without the changes that only the family's table can undo."""
        if checkpoint.is_from_mlx or any(map(_is_turned, tensors.values())):
            from weightmill.models.reading.from_mlx import from_mlx

            return dict(from_mlx(checkpoint, tensors))
        if self.is_packed and (traits := _traits(checkpoint.config)).in_out == "linears":
            # A packed module is a Linear, whatever it took the place of.
            ends = (f"{traits.embedding}.weight", f"{traits.head}.weight")
            for name, tensor in tensors.items():
                if isinstance(tensor, Coded) and not name.endswith(ends):
                    tensors[name] = transpose(tensor)
        return tensors

    @property
    def is_packed(self) -> bool:
        """Whether the source that was opened may hold packed weights. It reads nothing."""
        source = self.opened.get("source")
        return source is not None and any(each.dtype in CODES for each in source.tensors.values())

    def float_weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """`weights` leaves MXFP4 experts as their blocks, which some formats hold. This doesn't."""
        return with_blocks_widened(self.weights(checkpoint))

    def unadapted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of the weights that no adapter has changed."""
        return {name: tensor for name, tensor in weights.items() if tensor not in self._adapted}

    def decoder(self) -> "Decoder":
        return self._decoder

    @cached_property
    def _decoder(self) -> "Decoder":
        try:
            source = self.source
        except DamagedShards as damaged:
            from weightmill.models.reading.registry import check_small_files

            if damaged.small_files.config:  # an adapter has none
                check_small_files(damaged.small_files, damaged.problems)
                damaged.problems.raise_if_any()
            raise
        if source.pap is None:
            from weightmill.models.reading.registry import read_decoder

            weights, settings = self.weights(source), self.settings
            return read_decoder(source, weights, settings.context_length, settings.task)
        if self.adapter is None:
            from weightmill.formats.pap.read import read_decoder as read_pap
            from weightmill.models.reading.context import with_context

            model = with_context(read_pap(source.pap), self.settings.context_length)
            vocabulary = overrides.vocabulary_with_chat(model.vocabulary, self.settings)
            return replace(model, vocabulary=vocabulary)
        raise WeightmillError(
            f"An adapter names the modules of a checkpoint, and {source.label} is a .pap file. "
            "Use the checkpoint that it was built from as the source."
        )

    @cached_property
    def _source_is_adapter(self) -> bool:
        return is_adapter(self.settings.source, revision=self.settings.revision, pins=self._pins)

    @cached_property
    def _base(self) -> tuple[str, str]:
        if self._source_is_adapter and self.adapter is not None:
            is_named_twice = self.settings.adapter is not None
            return base_of(self.adapter, self.settings.revision, into_its_folder=is_named_twice)
        return self.settings.source, self.settings.revision

    def _open(
        self, role: str, source: str, revision: str, wanted: Wanted | None = None
    ) -> Checkpoint:
        checkpoint = open_checkpoint(
            source, revision=revision, pins=self._pins, wanted=wanted, as_base=role != "adapter"
        )
        checkpoint = with_deciding_card(checkpoint)
        if role not in self.opened or not self.opened[role].tensors:
            self._account_for_the_rest(role, checkpoint)
        if role not in self.opened or len(checkpoint.shards) > len(self.opened[role].shards):
            self.opened[role] = checkpoint
        return checkpoint

    def _account_for_the_rest(self, role: str, checkpoint: Checkpoint) -> None:
        """For what lies in or beside a checkpoint's files, and is not among its tensors."""
        label, left_out = checkpoint.label, checkpoint.left_out
        if name := left_out.get(wrappers.VALUE_HEAD):
            warn(f"{name} of {label} is left out, with the rest of the value head that trained it.")
        if name := left_out.get(wrappers.OTHER_ADAPTERS):
            warn(f"{label} holds several adapters. The default one is used, and not {name}.")
        if role != "source" or (self.adapter and self.adapter.folder == checkpoint.folder):
            return
        if name := left_out.get(wrappers.FACTORS):
            message = (
                f"{label} holds an adapter's factors, such as {name}. Only a source with its "
                f"{ADAPTER_CONFIG} beside it has them merged, since that file gives their scale."
            )
            if not checkpoint.tensors:
                raise WeightmillError(message)
            losses.refuse("adapter", message)
        elif (
            ADAPTER_CONFIG in checkpoint.listing
            and adapter_weights(checkpoint.listing) is None
            and not Path(label).is_file()
        ):
            losses.refuse(
                "adapter",
                f"{label} has {ADAPTER_CONFIG} and no adapter_model.safetensors, so its model may "
                "lack the tuning. Download or copy the adapter's weights too. If they are merged "
                f"already, remove {ADAPTER_CONFIG}.",
            )
