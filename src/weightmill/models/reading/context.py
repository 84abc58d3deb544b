"""The context that an output declares."""

from dataclasses import replace

from weightmill.errors import WeightmillError, warn
from weightmill.models.decoder.model import Decoder, Rope
from weightmill.models.decoder.rope import reach
from weightmill.tensors.recipes.views import slice_rows


def choose_context(declared: int, asked: int | None, rope: Rope | None = None) -> int:
    """`asked` is the setting, which may exceed `declared` as far as the rotary scaling reaches."""
    longest = reach(rope, declared)
    if asked is None:
        # A linear factor does not say whether the declared context is the old one or the new.
        if longest > declared and rope and rope.scaling == "yarn":
            warn(
                f"The source declares a context of {declared} tokens, and so does the output. Its "
                f"YaRN scaling reaches {longest}: set context_length={longest} to declare that."
            )
        return declared
    if asked > longest:
        raise WeightmillError(
            f"context_length={asked} is more than the model's {longest}. The setting can only "
            "lower it."
        )
    return asked


def longrope_context(declared: int, asked: int | None, rope: Rope | None, runtime: str) -> int:
    """For a runtime that takes one set of LongRoPE's factors for every text, by its context."""
    if rope is None or rope.short_factors == rope.long_factors:
        return declared
    original = rope.original_max_seq_len
    if asked is None and original < declared:
        warn(
            f"The output declares a context of {original} tokens, with LongRoPE's short factors. "
            f"Set context_length={declared} for the long ones, which {runtime} then takes for "
            "short texts too."
        )
    return asked or min(declared, original)


def with_context(model: Decoder, asked: int | None) -> Decoder:
    config, tensors = model.config, model.tensors
    length = choose_context(config.max_seq_len, asked, config.rope)
    if "wpe" in tensors and length < config.max_seq_len:
        tensors = {**tensors, "wpe": slice_rows(tensors["wpe"], 0, length)}
    return replace(model, config=replace(config, max_seq_len=length), tensors=tensors)
