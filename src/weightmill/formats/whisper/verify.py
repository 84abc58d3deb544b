"""ggml-model.bin, judged by what whisper.cpp hears with it."""

import re
import subprocess
import tempfile
import wave
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.inputs import Sources
from weightmill.formats.whisper.read import read
from weightmill.models.whisper import Whisper, read_whisper
from weightmill.runtime import whisper_cpp
from weightmill.settings import Settings
from weightmill.verification.checks import Finding, NotRun, Plan
from weightmill.verification.folders import differing_keys
from weightmill.verification.prompts import SPEECH
from weightmill.verification.reference import (
    attempting,
    require_memory,
    require_program,
    require_torch,
)
from weightmill.verification.tensors import check_tensors
from weightmill.verification.tokens import check_vocabulary

SPEAKER = "espeak-ng"
SAMPLE_RATE = 16_000
ENGLISH_ONLY_VOCABULARY = 51_864
# A source that hears worse than this is guessing, and two runtimes need not guess alike.
MOST_SOURCE_ERROR = 0.25
MOST_WORD_ERROR = 0.2


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    model = read_whisper(sources.source, sources.weights(sources.source))
    contents = cache(partial(read, path))

    def configuration() -> Finding:
        header = contents().metadata
        sizes = {key: size for key, size in asdict(model.config).items() if key in header}
        return Finding(list(differing_keys("the header", header, sizes)), {"fields": len(sizes)})

    return {
        "tensors": lambda: check_tensors(model.tensors, contents().weights),
        "configuration": configuration,
        "vocabulary": lambda: check_vocabulary(model.tokens, contents().tokens),
        "transcript": lambda: _check_transcript(path, sources, model),
    }


def word_error_rate(expected: str, found: str) -> float:
    """Words inserted, dropped or replaced, over those expected. Case and punctuation are free."""
    true, heard = (re.findall(r"\w+", text.lower()) for text in (expected, found))
    row = list(range(len(heard) + 1))
    for word in true:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1] / max(1, len(true))


def _check_transcript(path: Path, sources: Sources, model: Whisper) -> Finding:
    require_program(whisper_cpp.PROGRAM, "whisper.cpp, for example from conda-forge")
    require_program(SPEAKER, "it: it speaks the test sentence")
    weights = sum(tensor.size for tensor in model.tensors.values())
    require_memory(weights, 0, sources.settings.verify_memory)
    require_torch("The reference")
    with tempfile.TemporaryDirectory(prefix="weightmill-") as folder:
        wav = Path(folder, "speech.wav")
        with attempting(f"{SPEAKER} cannot speak"):
            samples = _speak(wav)
        expected = _reference(sources, model, samples)
        if word_error_rate(SPEECH, expected) > MOST_SOURCE_ERROR:
            raise NotRun(
                "the source itself does not transcribe the English test sentence: it hears "
                f"{expected!r:.120}"
            )
        found = whisper_cpp.transcribe(path, wav)
    rate = word_error_rate(expected, found)
    fault = f"whisper.cpp hears {found!r:.200}, where transformers hears {expected!r:.200}"
    figures = {
        "reference": "transformers" if sources.adapter is None else "transformers with PEFT",
        "runtime": "whisper.cpp",
        "reference_transcript": expected,
        "transcript": found,
        "word_error_rate": rate,
        "limits": {"word_error_rate": MOST_WORD_ERROR},
    }
    return Finding([fault] if rate > MOST_WORD_ERROR else [], figures)


def _speak(wav: Path) -> Array:
    """Write the test sentence at Whisper's rate, so that both sides get the very same samples."""
    command = [SPEAKER, "-v", "en-us", "-s", "140", "-w", str(wav), SPEECH]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    with wave.open(str(wav)) as spoken:
        original = np.frombuffer(spoken.readframes(spoken.getnframes()), "<i2")
        ratio = SAMPLE_RATE / spoken.getframerate()
    resampled = np.fft.irfft(np.fft.rfft(original), round(len(original) * ratio)) * ratio
    samples = np.clip(resampled, -32768, 32767).astype("<i2")
    with wave.open(str(wav), "wb") as output:
        output.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        output.writeframes(samples.tobytes())
    return np.asarray(samples / 32768, np.float32)


def _reference(sources: Sources, model: Whisper, samples: Array) -> str:
    from weightmill.verification import torch_models

    # A fine-tune's generation settings are its own. These are the ids that whisper.cpp starts
    # with, which follow from the vocabulary's size: start, English, transcribe, no timestamps.
    more = model.config.vocab_size - ENGLISH_ONLY_VOCABULARY
    if more < 0:
        raise NotRun(f"whisper.cpp's own token ids need {ENGLISH_ONLY_VOCABULARY:,} tokens")
    start = [50258, 50259, 50358 + more, 50362 + more] if more else [50257, 50362]
    with attempting("transformers cannot run the source"), torch_models.quietly():
        loaded = torch_models.source_model(sources.source, sources.adapter)
        ids = torch_models.transcribe(loaded, samples, SAMPLE_RATE, start, end=start[0] - 1)
        return b"".join(model.tokens[number] for number in ids).decode(errors="replace").strip()
