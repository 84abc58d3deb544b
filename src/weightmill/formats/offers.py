"""Asking a format for its layout, and finding which targets a source can give."""

import importlib
import io
from collections.abc import Collection
from contextlib import redirect_stderr
from dataclasses import replace

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.formats.inputs import Sources
from weightmill.formats.rounding import rounded_twice
from weightmill.layout import Folder, Layout
from weightmill.losses import accepting, taken
from weightmill.measuring import Unmeasured, planning
from weightmill.settings import Settings
from weightmill.targets import TARGETS, Target, check_dtype


def describe(target: Target, sources: Sources, settings: Settings) -> Layout | Folder:
    return described(target, sources, settings)[0]


def described(
    target: Target, sources: Sources, settings: Settings
) -> tuple[Layout | Folder, Collection[str]]:
    """The layout, and the losses that `accept` has let pass."""
    try:
        check_dtype(target, settings)
        with accepting(settings.accept):
            layout = _layout(target, sources, settings)
            if "source" in sources.opened and sources.is_packed and (said := rounded_twice(layout)):
                warn(said)
            return layout, taken()
    except WeightmillError as refusal:
        sources.doubt_headers()
        if not isinstance(refusal, WrongTarget):
            raise
        others = ", ".join(possible_targets(sources, settings, but=target.name))
        offer = f"This source can give: {others}." if others else "This source gives no target."
        raise WrongTarget(f"{refusal}\n{offer}") from None


def possible_targets(sources: Sources, settings: Settings, but: str = "") -> list[str]:
    """Those whose checks the source passes, at a dtype that they all hold."""
    from weightmill.sources.checkpoints.mtp import mtp_prefixes

    possible = []
    for target in TARGETS.values():
        try:
            # Nobody asked for these targets, nor for their warnings and measurements.
            with redirect_stderr(io.StringIO()), accepting(settings.accept), planning(None):
                if target.name in (but, "imatrix.gguf", "calibration", "release"):  # of model.gguf
                    continue
                if target.name == "merged" and settings.quantized is None:
                    if not mtp_prefixes(sources.source.config, list(sources.source.tensors)):
                        continue
                else:
                    _layout(target, sources, replace(settings, dtype="f16"))
        except (WeightmillError, Unmeasured, ModuleNotFoundError):
            continue
        possible.append(target.name)
    return possible


def _layout(target: Target, sources: Sources, settings: Settings) -> Layout | Folder:
    layout = importlib.import_module(target.module).describe(sources, settings)
    return layout if isinstance(layout, Folder) else list(layout)
