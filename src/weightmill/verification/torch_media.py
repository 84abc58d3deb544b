"""The vectors that transformers makes of a picture or a sound, for the text model to read."""

import inspect
from typing import Any

import numpy as np
import torch
import transformers

from weightmill.dtypes import Array


def picture_inputs(model: Any, pixels: Array) -> dict[str, torch.Tensor]:
    """What the image processor makes of normalised pixels, (height, width, 3), without resizing.

    The processors themselves would need torchvision or pillow. The arguments that a model takes
    tell how it wants a picture cut up.
    """
    vision, values = model.config.vision_config, torch.tensor(pixels, dtype=torch.float32)
    takes = inspect.signature(model.get_image_features).parameters
    patch = getattr(vision, "model_patch_size", vision.patch_size)
    rows, cols = len(pixels) // patch, pixels.shape[1] // patch
    if "image_grid_thw" in takes:  # Patches in squares, each with a frame for every step in time.
        merge, frames = vision.spatial_merge_size, vision.temporal_patch_size
        cut = values.view(rows // merge, merge, patch, cols // merge, merge, patch, 3, 1)
        patches = cut.permute(0, 3, 1, 4, 6, 7, 2, 5).repeat_interleave(frames, 5)
        grid = torch.tensor([[1, rows, cols]])
        return {"pixel_values": patches.reshape(rows * cols, -1), "image_grid_thw": grid}
    if "image_position_ids" in takes:
        patches = values.view(rows, patch, cols, patch, 3).transpose(1, 2)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(cols)).flip(1)
        flat = patches.reshape(1, rows * cols, -1)
        return {"pixel_values": flat, "image_position_ids": places[None]}
    planes = values.permute(2, 0, 1)[None]
    if "image_sizes" in takes:
        return {"pixel_values": planes, "image_sizes": torch.tensor([pixels.shape[:2]])}
    return {"pixel_values": planes[None] if "pixel_attention_mask" in takes else planes}


def seen(model: Any, pixels: Array) -> Array:
    """(tokens, width). Those of a deepstack follow each token's own, as in llama.cpp."""
    found = model.get_image_features(**picture_inputs(model, pixels), return_dict=True)
    deep = getattr(found, "deepstack_features", None) or ()
    parts = [
        found.pooler_output[0],
        *(each[0] if isinstance(each, tuple | list) else each for each in deep),
    ]
    vectors: Array = torch.cat(parts, dim=-1).numpy()
    return vectors


def heard(model: Any, samples: Array, options: dict[str, Any]) -> Array:
    """`options` are those of the source's feature extractor."""
    extractor = transformers.FEATURE_EXTRACTOR_MAPPING[type(model.config)](**options)
    given = extractor([samples], return_tensors="pt")
    found = model.get_audio_features(given["input_features"], given["input_features_mask"].bool())
    vectors: Array = found.pooler_output[found.attention_mask].numpy()
    return vectors


def token_vector(model: Any, number: int) -> Array:
    return np.asarray(model.get_input_embeddings()(torch.tensor(number)))
