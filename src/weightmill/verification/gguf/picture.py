"""Holds what libmtmd makes of a picture and of a sound with a projector to transformers."""

import gc
import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.header import read_header
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.projector import image_processor, projector_model
from weightmill.formats.inputs import Sources
from weightmill.runtime import mtmd
from weightmill.settings import Settings
from weightmill.sources.checkpoints.files import read_json
from weightmill.verification.behaviour import require_finite
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.reference import attempting, require_memory, require_torch

# Of the difference of the vectors, as a share of their length: for all together, and for the worst.
LIMITS = (0.02, 0.2)
ROUNDED_LIMITS = (0.15, 0.75)  # with bf16 or 8 bits a weight
GRID = (5, 6)  # tokens: two unequal sides, each longer than a window of attention
SAMPLES = 25_600
ROW_END = "v.token_embd.img_break"

Vision = Keys.ClipVision


def check_picture(path: Path, sources: Sources, settings: Settings) -> Finding:
    """And a sound, if the source hears."""
    library = mtmd.library()
    if library is None:
        raise NotRun(f"{mtmd.PROGRAM} is not on PATH with its libmtmd. Install llama.cpp.")
    with redirect_stderr(io.StringIO()):  # the build has given the source's warnings
        model = projector_model(sources, settings)
    is_exact = {info.encoding for info in read_header(path).tensors} <= {"f32", "f16"}
    most, most_of_one = LIMITS if is_exact else ROUNDED_LIMITS
    fields = {key: field.value for key, field in model.fields.items()}
    media = {"picture": picture(*picture_size(model, fields))}
    if fields.get(Keys.Clip.HAS_AUDIO_ENCODER):
        media["sound"] = sound()
    reference, expected = _reference(sources, model, fields, media)
    gc.collect()
    require_finite(expected.values())
    faults, figures = [], dict[str, Any](reference=reference, runtime="libmtmd")
    notes = []
    for name, true in expected.items():
        try:
            found = mtmd.embed(library, path, media[name], true.shape[1])
        except WeightmillError as error:
            if mtmd.TOO_NEW in str(error):
                raise NotRun("this llama.cpp is too old for the projector") from None
            raise
        if found.shape != true.shape or not np.isfinite(found).all():
            faults.append(f"the {name} does not give {len(true)} finite vectors, but {len(found)}")
            continue
        if np.allclose(np.mean(found**2, axis=1), 1, atol=1e-3):
            notes.append(
                f"this llama.cpp scales each vector of a {name} to one length, as the source does "
                "not, so only their directions are checked"
            )
            found = found * np.sqrt(np.mean(true**2, axis=1, keepdims=True))
        errors, lengths = np.linalg.norm(found - true, axis=1), np.linalg.norm(true, axis=1)
        usual = float(np.sqrt(np.mean(lengths**2))) or 1.0
        whole, worst = float(np.sqrt(np.mean(errors**2))) / usual, float(errors.max()) / usual
        cosines = (found * true).sum(1) / np.maximum(np.linalg.norm(found, axis=1) * lengths, 1e-30)
        figures[f"{name}_error"] = whole
        figures[f"{name}_worst_error"] = worst
        figures["least_cosine"] = min(float(cosines.min()), figures.get("least_cosine", 1.0))
        if whole > most or worst > most_of_one:
            faults.append(
                f"the vectors of a {name} differ from the source's by {whole:.1%} of their length, "
                f"and one by {worst:.1%}. The limits are {most:.0%} and {most_of_one:.0%}"
            )
    return Finding(faults, figures, notes)


def picture_size(model: GgufModel, fields: Mapping[str, Any]) -> tuple[int, int]:
    """One that neither side resizes, nor the table of positions, if there is one for a square."""
    if any(t.name == "v.position_embd.weight" and len(t.shape) == 2 for t in model.tensors):
        return fields[Vision.IMAGE_SIZE], fields[Vision.IMAGE_SIZE]
    merged = fields.get(Vision.SPATIAL_MERGE_SIZE) or fields[Vision.Projector.SCALE_FACTOR]
    side = merged * fields[Vision.PATCH_SIZE]
    return GRID[0] * side, GRID[1] * side


def picture(height: int, width: int) -> Array:
    """Smooth waves, other in each colour, which differ little if a runtime resamples them."""
    y, x, colour = np.meshgrid(*(np.linspace(0, 1, n) for n in (height, width, 3)), indexing="ij")
    waves = np.sin(9 * x + 4 * colour + 7 * y * y) + np.cos((5 + 6 * colour) * y - 3 * x)
    return np.asarray(np.rint(127 + 63 * waves), np.uint8)


def sound() -> Array:
    """A rising tone over noise, which leaves no band of the spectrum empty."""
    time = np.arange(SAMPLES) / SAMPLES
    noise = np.random.default_rng(0).normal(0, 0.05, SAMPLES)
    return np.asarray(0.3 * np.sin(2000 * time + 9000 * time**2) + noise, np.float32)


def _reference(
    sources: Sources, model: GgufModel, fields: Mapping[str, Any], media: Mapping[str, Array]
) -> tuple[str, dict[str, Array]]:
    source = sources.source
    weights = sum(tensor.size for tensor in source.tensors.values())
    require_memory(weights, 0, sources.settings.verify_memory)
    require_torch("The reference")
    import transformers

    from weightmill.verification import torch_media, torch_models

    path = source.companions.get("processor_config.json")
    processor = read_json(path) if path else {}
    with attempting("transformers cannot run the source"), torch_models.quietly():
        name, whole = torch_models.source_model(sources, transformers.AutoModelForImageTextToText)
        inner = (whole.get_base_model() if hasattr(whole, "get_base_model") else whole).model
        pixels = _normalised(media["picture"], image_processor(source), fields)
        expected = {"picture": torch_media.seen(inner, pixels)}
        if any(tensor.name == ROW_END for tensor in model.tensors):
            token = processor.get("image_break_token", "[IMG_BREAK]")
            number = torch_models.tokenizer_of(source).convert_tokens_to_ids(token)
            ends = range(GRID[1], len(expected["picture"]), GRID[1])
            vector = torch_media.token_vector(inner, number)
            expected["picture"] = np.insert(expected["picture"], ends, vector, axis=0)
        if "sound" in media:
            options = processor.get("feature_extractor") or {}
            expected["sound"] = torch_media.heard(inner, media["sound"], options)
    return name, expected


def _normalised(pixels: Array, options: Mapping[str, Any], fields: Mapping[str, Any]) -> Array:
    """By the source's image processor. Where that is silent, as the file should say."""
    if not options.keys() >= {"image_mean", "image_std", "do_normalize"}:
        return np.asarray((pixels / 255 - fields[Vision.IMAGE_MEAN]) / fields[Vision.IMAGE_STD])
    gain = options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1
    if not options["do_normalize"]:
        return np.asarray(pixels * float(gain))
    return np.asarray((pixels * float(gain) - options["image_mean"]) / options["image_std"])
