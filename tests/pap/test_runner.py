"""The runner's KV cache and its bounds, and q8 blocks that cross rows and chunks."""

import tracemalloc

import numpy as np
import pytest
from models import TOKENS, reference_logits, tiny_model
from pap_files import STORED, Record
from support import build

from weightmill.errors import WeightmillError
from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import BATCH, Runner
from weightmill.tensors.kernels.q8 import quantize_q8_twin
from weightmill.tensors.recipes import q8, tensor

IDS = np.random.default_rng(1).integers(0, TOKENS, BATCH + 44).tolist()
LONG = {"max_position_embeddings": len(IDS)}
MODELS = {"gpt2": {"n_positions": len(IDS)}, "mixtral": {**LONG, "sliding_window": 20}}


@pytest.mark.parametrize("family", MODELS)
def test_any_split_of_the_tokens_gives_transformers_logits(tmp_path, family):
    source = tiny_model(family, tmp_path / "source", **MODELS[family])
    runner = Runner(read_decoder(build(tmp_path, "model.pap", source=source, dtype="f32")))
    expected = reference_logits(source, IDS)
    for cuts in ([], [5, 6, 7, 50, 290], range(1, len(IDS))):
        runner.reset()
        logits = np.concatenate([runner.feed(part.tolist()) for part in np.split(IDS, cuts)])
        assert np.abs(logits - expected).max() < 1e-3
    runner.reset()
    assert np.abs(runner.advance(IDS) - expected[-1:]).max() < 1e-3


def test_a_model_that_is_not_kept_runs_alike_in_little_memory(tmp_path, monkeypatch):
    source = tiny_model("llama", tmp_path / "source", intermediate_size=4099, vocab_size=8000)
    model = read_decoder(build(tmp_path, "model.pap", source=source, dtype="q8"))
    expected = Runner(model).feed(IDS[:2])
    monkeypatch.setattr(tensor, "CHUNK_ELEMENTS", 10_000)
    tracemalloc.start()
    logits = Runner(model, kept_bytes=0).feed(IDS[:2])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.abs(logits - expected).max() < 1e-3
    assert peak < 4 * model.tensors["lm_head"].size / 2


def test_tokens_beyond_the_vocabulary_or_the_context_are_refused():
    runner = Runner(read_decoder(STORED / "version-2.pap"))
    with pytest.raises(WeightmillError, match="none has id 320"):
        runner.feed([320])
    runner.feed([1] * 64)
    with pytest.raises(WeightmillError, match="65 tokens do not fit the context of 64"):
        runner.feed([1])


@pytest.mark.parametrize("shape", [(1, 5), (40, 7), (9, 32), (13, 101)])
def test_q8_does_not_depend_on_chunks_or_windows(tmp_path, monkeypatch, shape):
    for module in (tensor, q8):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 32)
    monkeypatch.setattr(q8, "SKIPPED_FOR_A_READ", 20)
    rng = np.random.default_rng(0)
    values = rng.normal(size=shape).astype(np.float32)
    data = b"".join(chunk.tobytes() for chunk in q8.Q8(tensor.constant("w", values)).chunks())
    assert data == quantize_q8_twin(values).tobytes()

    (tmp_path / "blocks").write_bytes(b"abc" + data)
    stored = q8.dequantized("w", str(tmp_path / "blocks"), 3, shape)
    expected = Record(*shape, 2, data).values()
    for _ in range(30):
        rows, cols = (range(*sorted(rng.choice(size + 1, 2, replace=False))) for size in shape)
        assert np.array_equal(stored.read(rows, cols), expected[np.ix_(rows, cols)])
