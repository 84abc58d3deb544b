"""The mel filter bank of Whisper's front end."""

import math

import numpy as np

from weightmill.dtypes import Array

SAMPLE_RATE = 16_000
FFT_POINTS = 400
FREQUENCIES = FFT_POINTS // 2 + 1

# Slaney's scale is linear up to 1 kHz, and above that rises 27 mels for each factor of 6.4.
KNEE_HZ = 1000.0
HZ_PER_MEL = 200 / 3
KNEE_MEL = KNEE_HZ / HZ_PER_MEL
LOG_PER_MEL = math.log(6.4) / 27


def _hertz(mel: float) -> float:
    if mel < KNEE_MEL:
        return mel * HZ_PER_MEL
    return KNEE_HZ * math.exp(LOG_PER_MEL * (mel - KNEE_MEL))


def mel_filters(bins: int) -> Array:
    """(bins, 201) in float32. It is rounded twice, as OpenAI's was, and so has the same bits."""
    top = KNEE_MEL + math.log(SAMPLE_RATE / 2 / KNEE_HZ) / LOG_PER_MEL
    edges = np.array([_hertz(mel) for mel in np.linspace(0, top, bins + 2)])[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.arange(FREQUENCIES) * (SAMPLE_RATE / FFT_POINTS)

    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    triangles = np.where(heights > 0, heights, 0.0).astype(np.float32)
    filters: Array = (triangles * (2 / (high - low))).astype(np.float32)
    # OpenAI's bank has this sign, which np.maximum gives or not depending on the processor.
    filters[0, 0] = -0.0
    return filters
