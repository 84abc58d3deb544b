"""What whisper.cpp 1.8.3 assumes of a model, because the file has no field for it."""

import re
from collections.abc import Iterator

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.formats.whisper.mel import FFT_POINTS, SAMPLE_RATE
from weightmill.models.whisper import Whisper, WhisperConfig
from weightmill.tensors.recipes.ggml import BLOCK

MULTILINGUAL, LARGE_V3 = 51_865, 51_866
KNOWN_VOCAB_SIZES = (51_864, MULTILINGUAL, LARGE_V3)
FIRST_TIMESTAMP = "<|0.00|>"
TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")
# Measured: with one more layer, a graph outgrows its 4,096 nodes unless flash attention is on.
MOST = {"encoder_layers": 85, "decoder_layers": 54, "num_mel_bins": 4096}
LEAST_TARGET_POSITIONS = 10  # it decodes half of them, less four
WINDOW_POSITIONS = 1500  # 30 seconds
FRONT_END = {"sampling_rate": SAMPLE_RATE, "n_fft": FFT_POINTS, "hop_length": 160}


def check(model: Whisper, dtype: str) -> None:
    config = model.config
    if faults := [*_sizes(config), *_computation(model), *_tokens(model)]:
        raise WrongTarget(f"whisper.cpp cannot run this model: {'; '.join(faults)}.")
    if dtype == "q8" and config.d_model % BLOCK:
        raise WeightmillError(
            f"dtype=q8 stores rows in blocks of {BLOCK}, and d_model is {config.d_model}. "
            "Use dtype=f16."
        )
    if dtype == "f32":
        warn(
            "whisper.cpp 1.8.3 aborts on an f32 model when it runs on a CPU, where its "
            "convolutions take only f16. Use dtype=f16 to transcribe."
        )
    if config.vocab_size not in KNOWN_VOCAB_SIZES:
        warn(
            f"vocab_size is {config.vocab_size}. whisper.cpp derives the number of languages from "
            "it, and takes this model for an English-only one that lacks the last timestamps."
        )
    if config.max_source_positions != WINDOW_POSITIONS:
        warn(
            f"The encoder hears {config.max_source_positions / 50:g} s at a time, and whisper.cpp "
            "steps through audio as if it heard 30 s. Transcribe clips no longer than either."
        )


def special_ids(vocab_size: int) -> dict[str, int]:
    """The ids that the runtime prompts with and stops at. It derives them from the size alone."""
    multilingual = vocab_size >= MULTILINGUAL
    end = 50_256 + multilingual
    translate = 50_357 + (vocab_size - MULTILINGUAL + 1 if multilingual else 0)
    return {
        "<|endoftext|>": end,
        "<|startoftranscript|>": end + 1,
        "<|en|>": end + 2,
        "<|translate|>": translate,
        "<|transcribe|>": translate + 1,
        "<|startofprev|>": translate + 3,
        "<|notimestamps|>": translate + 5,
        FIRST_TIMESTAMP: translate + 6,
    }


def _sizes(config: WhisperConfig) -> Iterator[str]:
    for key in ("encoder_ffn_dim", "decoder_ffn_dim"):
        if (size := getattr(config, key)) != 4 * config.d_model:
            yield f"{key} is {size}, not 4 times d_model ({4 * config.d_model})"
    for key, most in MOST.items():
        if (size := getattr(config, key)) > most:
            yield f"{key} is {size}, over {most}"
    if config.max_target_positions < LEAST_TARGET_POSITIONS:
        yield f"max_target_positions is {config.max_target_positions}, too few to decode a token"
    if config.encoder_attention_heads != config.decoder_attention_heads:
        yield (
            f"the decoder has {config.decoder_attention_heads} attention heads, and its "
            f"cross-attention would be scaled for the encoder's {config.encoder_attention_heads}"
        )


def _computation(model: Whisper) -> Iterator[str]:
    if model.activation != "gelu" and not model.activation.startswith("gelu_"):
        yield f"activation_function is {model.activation}, not gelu"
    for key, fixed in FRONT_END.items():
        if (value := model.front_end.get(key)) not in (None, fixed):
            yield f"the feature extractor's {key} is {value!r}, not {fixed}"


def _tokens(model: Whisper) -> Iterator[str]:
    size = model.config.vocab_size
    assumed, least = special_ids(size), special_ids(0)[FIRST_TIMESTAMP] + 1
    cause = f"it derives the number of languages and the special ids from vocab_size ({size}), and"
    remedy = "To add a language, train an existing language's token and keep the vocabulary"
    if size > LARGE_V3:
        yield f"{cause} aborts above {LARGE_V3}. {remedy}"
    elif size < least:
        yield f"{cause} reads beyond a vocabulary of fewer than {least}"
    elif moved := [pair for pair in model.named_ids if assumed.get(pair[0], pair[1]) != pair[1]]:
        token, id_ = moved[0]
        yield f"{cause} would take {token} to be {assumed[token]}, where it is {id_}. {remedy}"
    else:
        for token, id_ in model.named_ids:
            if id_ >= assumed[FIRST_TIMESTAMP] and not TIMESTAMP.fullmatch(token):
                yield f"{cause} would take the token {token!r} ({id_}) for a timestamp. {remedy}"
                break
    if b" " not in model.tokens:
        yield "no token is a single space, which it looks up to suppress a blank start"
