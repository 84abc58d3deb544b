"""The inputs of one model, opened when a format asks for them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightmill.errors import WeightmillError, warn
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint, DamagedShards, is_consolidated
from weightmill.sources.checkpoints.fp8 import AlreadyQuantized, quantization_holder, widen
from weightmill.sources.checkpoints.names import ADAPTER_CONFIG, adapter_weights
from weightmill.sources.checkpoints.open import open_checkpoint, with_file
from weightmill.sources.hub.records import doubt
from weightmill.sources.lora.adapter import adapted, merge
from weightmill.sources.lora.base import base_of, is_adapter
from weightmill.store.cache import Cache
from weightmill.tensors.recipes.tensor import Tensor

if TYPE_CHECKING:
    from weightmill.models.decoder.model import Decoder

Wanted = Callable[[Mapping[str, Any], Sequence[str]], Collection[str]]


class Sources:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.opened: dict[str, Checkpoint] = {}  # by role: source, adapter or quantized
        self._pins = Cache(Path(settings.cache_dir)).pins

    @cached_property
    def source(self) -> Checkpoint:
        base = self._open("source", *self._base)
        if ADAPTER_CONFIG in base.listing and adapter_weights(base.listing) is None:
            warn(
                f"{base.label} has {ADAPTER_CONFIG} and no adapter_model.safetensors, so that "
                "adapter is not merged. If it should be, download or copy its weights too."
            )
        if base.pap:
            from weightmill.formats.pap.file import parse

            self.opened["source"] = replace(base, header_digest=parse(base.pap).header_digest)
        return base if self.adapter is None or base.pap else adapted(base, self.adapter)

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
        """The tensors that the model computes with: FP8 widened, and the adapter merged."""
        try:
            tensors = widen(checkpoint.tensors, quantization_holder(checkpoint))
        except AlreadyQuantized as refusal:
            if self.adapter is None:
                raise
            raise WeightmillError(
                f"The base of the adapter {self.adapter.label} is {checkpoint.label}, which is "
                f"quantised: {refusal.evidence} Name the model that it was quantised from, as in "
                f"source=BASE adapter={self.adapter.label}"
            ) from None
        if self.adapter is None:
            return tensors
        if is_consolidated(checkpoint):
            from weightmill.models.mistral_consolidated import with_adapter

            return with_adapter(checkpoint, tensors, self.adapter)
        return merge(tensors, self.opened["source"].config, self.adapter)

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

            return with_context(read_pap(source.pap), self.settings.context_length)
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
            return base_of(self.adapter)
        return self.settings.source, self.settings.revision

    def _open(
        self, role: str, source: str, revision: str, wanted: Wanted | None = None
    ) -> Checkpoint:
        checkpoint = open_checkpoint(
            source, revision=revision, pins=self._pins, wanted=wanted, as_base=role != "adapter"
        )
        if role not in self.opened or len(checkpoint.shards) > len(self.opened[role].shards):
            self.opened[role] = checkpoint
        return checkpoint
