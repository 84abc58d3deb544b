"""ggml-model.bin, judged by what whisper.cpp hears with it."""

import re
import subprocess
import tempfile
import wave
from functools import cache, partial
from pathlib import Path

import numpy as np

from weightmill.dtypes import Array
from weightmill.formats.contents import Contents
from weightmill.formats.inputs import Sources
from weightmill.formats.whisper.mel import mel_filters
from weightmill.formats.whisper.read import read
from weightmill.formats.whisper.write import HEADER_FIELDS, MAGIC
from weightmill.models.whisper import (
    EMBEDDING,
    Whisper,
    WhisperConfig,
    read_whisper,
    require_whisper,
)
from weightmill.runtime import whisper_cpp
from weightmill.settings import Settings
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.fields import departure
from weightmill.verification.folders import starts_with
from weightmill.verification.prompts import SPEECH
from weightmill.verification.reference import (
    attempting,
    require_memory,
    require_program,
    require_torch,
)
from weightmill.verification.tensors import check_tensors
from weightmill.verification.tokens import check_vocabulary

# ggml's number for a file whose matrices have each type. Quantised ones add 1000 per version.
FILE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2002, "q4_1": 2003, "q8_0": 2007, "q5_0": 2008}
FILE_TYPES |= {"q5_1": 2009, **{f"q{bits}_k": 2008 + bits for bits in range(2, 7)}}
FILTER_ERROR = 1e-7  # a few roundings to float32 of values under 0.05
SPEAKER = "espeak-ng"
SAMPLE_RATE = 16_000
ENGLISH_ONLY_VOCABULARY = 51_864
# A source that hears worse than this is guessing, and two runtimes need not guess alike.
MOST_SOURCE_ERROR = 0.25
MOST_WORD_ERROR = 0.2


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if not starts_with(path, MAGIC.to_bytes(4, "little")):
        return None
    return Recognised("ggml-model.bin", {"dtype": read(path).metadata["dtype"]})


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    require_whisper(sources.source)
    model = read_whisper(sources.source, sources.weights(sources.source))
    contents = cache(partial(read, path))

    def vocabulary() -> Finding:
        # whisper.cpp names the tokens that a file leaves out, and OpenAI's lack the end of text.
        tokens, ends = contents().tokens, model.tokens[-1:] == (b"<|endoftext|>",)
        short = ends and len(tokens) == len(model.tokens) - 1
        return check_vocabulary(model.tokens[:-1] if short else model.tokens, tokens)

    return {
        "tensors": lambda: check_tensors(model.tensors, contents().weights),
        "configuration": lambda: _check_header(path, model.config, contents()),
        "vocabulary": vocabulary,
        "transcript": lambda: _check_transcript(path, sources, model),
    }


def _check_header(path: Path, config: WhisperConfig, contents: Contents) -> Finding:
    """From the bytes, since the header has the width twice and the reader skips the filters."""
    names = (*HEADER_FIELDS, "the number of mel filters", "the length of a mel filter")
    *sizes, file_type, bins, length = np.fromfile(path, "<i4", len(names) + 1, offset=4).tolist()
    filters = mel_filters(config.num_mel_bins)
    expected = (*(getattr(config, field) for field in HEADER_FIELDS), *filters.shape)
    rows = zip(names, expected, (*sizes, bins, length), strict=True)
    faults = [departure(*row) for row in rows if row[1] != row[2]]
    if (bins, length) == filters.shape:
        held = np.fromfile(path, "<f4", filters.size, offset=4 * (len(names) + 2))
        if not np.allclose(held, filters.reshape(-1), rtol=0, atol=FILTER_ERROR):
            faults.append("the mel filters are not Whisper's")
    # whisper.cpp allocates each matrix by the file's type, and checks the quantisation's version.
    matrix = contents.weights.get(EMBEDDING)
    if matrix and file_type != FILE_TYPES.get(matrix.encoding):
        faults.append(f"the file type is {file_type}, and the matrices are {matrix.encoding}")
    return Finding(faults, {"fields": len(names) + 2})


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
        _, loaded = torch_models.source_model(sources)
        ids = torch_models.transcribe(loaded, samples, SAMPLE_RATE, start, end=start[0] - 1)
        return b"".join(model.tokens[number] for number in ids).decode(errors="replace").strip()
