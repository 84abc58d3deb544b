"""output/calibration: the source's statistics on a text, for fitted files of every size."""

import io
import json
import os
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf.calibration import open_text
from weightmill.formats.gguf.encodings import quantisable
from weightmill.formats.gguf.fitted import check_size, first_rows
from weightmill.formats.gguf.mapping import drafted, gguf_model
from weightmill.formats.gguf.model import Placed
from weightmill.formats.gguf.source import is_gguf
from weightmill.formats.gguf.write import plain_mix
from weightmill.formats.inputs import Sources
from weightmill.formats.statistics import INDEX, VERSION, Index, read_statistics
from weightmill.gguf_types import is_fitted
from weightmill.layout import Batch, Folder, whole_file
from weightmill.measuring import Job, Measurement, Needs, measured
from weightmill.models.reading.registry import family_of
from weightmill.models.reading.wrapper import Layout
from weightmill.settings import Settings
from weightmill.sources.texts import Chat, model_text
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.store.atomic import write_bytes
from weightmill.tensors.recipes.fitted import signs_of
from weightmill.tensors.recipes.tensor import Tensor

CHUNK_TOKENS, FEWEST_CHUNKS, MOST_CHUNKS = 512, 2, 128
_CHARACTERS_FOR_A_CHUNK = 8192  # Of a longer text, only so many are tokenised.
_LIBRARY_BYTES = 2 << 30  # torch and transformers, and a small model's round


@dataclass(frozen=True, eq=False)
class Calibrate(Measurement):
    rule = "calibrate"
    config: str  # as JSON
    weights: dict[str, Tensor]
    tensors: tuple[Placed, ...]  # of the GGUF file, those that can be quantised
    ids: bytes  # int32
    chunk: int  # tokens
    text: str  # its digest
    is_on_cpu: bool

    @property
    def needs(self) -> Needs:
        sizes = [sum(part.size for part in tensor.parts) for tensor in self.tensors]
        return Needs(
            libraries=("torch", "transformers"),
            code=("fitting", "tensors", "formats/statistics.py", "formats/gguf/allocation.py"),
            memory=_LIBRARY_BYTES + 32 * max(sizes),
            disk=sum(sizes),
            gpus=0 if self.is_on_cpu else 1,
        )

    def run(self, job: Job) -> None:
        # torch reads this once. Huge pages halve the time that goes to page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        from weightmill.fitting.measure import measure

        chunks = np.frombuffer(self.ids, "<i4").reshape(-1, self.chunk)
        entries = measure(json.loads(self.config), self.weights, self.tensors, chunks, job)
        if 2 * len(entries) < len(self.tensors):
            missed = next(tensor.name for tensor in self.tensors if tensor.name not in entries)
            raise WeightmillError(
                f"transformers computes with only {len(entries)} of this model's "
                f"{len(self.tensors)} matrices as llama.cpp has them, and not with {missed}. So it "
                "cannot be fitted. Choose a named type, such as q4_k_m."
            )
        known = [tensor for tensor in self.tensors if tensor.name in entries]
        signs = {t.name: signs_of(first_rows(t)) for t in (known[len(known) // 2], known[-1])}
        shapes = {tensor.name: tensor.shape for tensor in self.tensors}
        index = Index(VERSION, self.text, chunks.size, shapes, signs, entries)
        write_bytes(job.folder / INDEX, msgspec.json.encode(index))


def describe(sources: Sources, settings: Settings) -> Folder:
    if settings.calibration is None:
        raise WeightmillError(
            "calibration is measured on a text. Name one with --config calibration=TEXT."
        )
    if Path(settings.calibration).is_dir():
        folder = Path(settings.calibration)
        sources.opened["calibration"] = read_statistics(folder).checkpoint
    else:
        [folder] = measured(step(sources, settings, settings.calibration))
    names = (INDEX, *read_statistics(folder).checkpoint.shards)
    return Folder([Batch("statistics", {name: [whole_file(folder / name)] for name in names})], {})


def step(sources: Sources, settings: Settings, text: str) -> Calibrate:
    """It refuses all that can be known before the work, a fitted type's size too."""
    if is_gguf(settings.source) or sources.source.pap is not None:
        raise WrongTarget(
            "Statistics are measured in transformers, on a checkpoint. Build output/calibration "
            "from the checkpoint that this file was made of, and name that folder as calibration."
        )
    with redirect_stderr(io.StringIO()):  # The next line gives the same warnings.
        draft, vocabulary = drafted(sources, settings)
    model = gguf_model(sources, settings)
    if draft.task != "generate" or f"{model.architecture}.decoder_start_token_id" in model.fields:
        raise WrongTarget(
            f"Fitting measures how a decoder predicts the next token, and {sources.source.label} "
            "is not used so. Choose a named type, such as q4_k_m."
        )
    for dtype in filter(is_fitted, (settings.dtype, *settings.quants)):
        check_size(replace(settings, dtype=dtype), model, plain_mix(model))
    digest = open_text(sources, "calibration", text)
    context = model.fields[f"{model.architecture}.context_length"].value
    chunks = _chunks(Path(text), vocabulary, min(CHUNK_TOKENS, context))
    source = sources.source
    config, weights, wrapper = source.config, sources.float_weights(source), family_of(source)[2]
    if isinstance(wrapper, Layout):
        config, weights = wrapper.config(source), dict(wrapper.tensors(source, weights))
    return Calibrate(
        "statistics",
        json.dumps(config, sort_keys=True),
        weights,
        tuple(quantisable(model)),
        chunks.tobytes(),
        chunks.shape[1],
        digest,
        settings.device == "cpu",
    )


def _chunks(path: Path, vocabulary: Vocabulary, length: int) -> Array:
    """Rows of ids, from all over the text. Each starts as a text does."""
    template = vocabulary.chat_templates.get("default")
    text = model_text(
        path, "calibration", Chat(template, vocabulary.named_tokens, vocabulary.add_bos)
    )
    if len(text) > MOST_CHUNKS * _CHARACTERS_FOR_A_CHUNK:
        starts = (len(text) * number // MOST_CHUNKS for number in range(MOST_CHUNKS))
        text = "\n".join(text[start : start + _CHARACTERS_FOR_A_CHUNK] for start in starts)
    start = [vocabulary.special["bos"]] if vocabulary.add_bos else []
    ids = [*start, *Codec(vocabulary).encode(text, special=False)]
    count = len(ids) // length
    if count < FEWEST_CHUNKS:
        raise WeightmillError(
            f"The calibration text {path} is too short: it has {len(ids)} tokens, and "
            f"{FEWEST_CHUNKS * length} are needed. Good statistics take some tens of thousands, of "
            "varied text."
        )
    chunks = np.array(ids[: count * length], "<i4").reshape(count, length)
    chunks[:, : len(start)] = start
    kept = min(count, MOST_CHUNKS)
    return chunks[np.arange(kept) * count // kept]
