"""The families whose operations are optional keys of .pap, run from the file."""

import numpy as np
import pytest
from family_rows.dense import ROWS, variant
from gguf_files import write_gguf
from models import TOKENS, reference_logits
from planting import failed, verified
from support import build

from weightmill.errors import WrongTarget
from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import Runner

IDS = np.random.default_rng(0).integers(0, TOKENS, 96).tolist()
WITHOUT_VIEW = ("gpt_neox", "gemma4", "gemma4_text")
CASES = {name: row for name, row in ROWS.items() if row.model_type not in WITHOUT_VIEW}
# llama.cpp's graphs cannot have these.
ONLY_PAP = {
    "gemma2 without caps": variant(ROWS["gemma2"], attn_logit_softcapping=None),
    "gemma untied": variant(ROWS["gemma"], tie_word_embeddings=False),
    "gemma3_text out of step": variant(
        ROWS["gemma3_text"], layer_types=["full_attention", *["sliding_attention"] * 2]
    ),
    "phi3 with a window": variant(ROWS["phi3"], sliding_window=16),
    "olmo2 with biases": variant(ROWS["olmo2"], attention_bias=True),
    "smollm3 with windows": variant(
        ROWS["smollm3"], no_rope_layer_interval=2, use_sliding_window=True, sliding_window=16
    ),
}


def error(ours, theirs):
    return np.abs(ours - theirs).max() / theirs.std()


@pytest.mark.parametrize("name", [*CASES, *ONLY_PAP])
def test_the_runner_computes_what_transformers_does(tmp_path, name):
    row = (CASES | ONLY_PAP)[name]
    source = row.make(row, tmp_path / "source")
    model = read_decoder(build(tmp_path, "model.pap", source=source, dtype="f32"))
    assert error(Runner(model).feed(IDS), reference_logits(source, IDS)) < 1e-3
    if name in ONLY_PAP:
        with pytest.raises(WrongTarget, match=r"llama\.cpp"):
            write_gguf(source)


def test_longrope_changes_its_frequencies_as_a_text_grows(tmp_path):
    row = ROWS["phi3 beyond its first context"]
    source = row.make(row, tmp_path / "source")
    runner = Runner(read_decoder(build(tmp_path, "model.pap", source=source, dtype="f32")))
    for start, stop in ((0, 32), (32, 33), (33, 40)):
        expected = reference_logits(source, IDS[:stop])[start:]
        assert error(runner.feed(IDS[start:stop]), expected) < 1e-3


@pytest.mark.parametrize("name", ["gemma2", "gemma3_text", "phi3", "olmo3", "smollm3"])
def test_a_pap_file_verifies_and_is_a_source(tmp_path, name):
    source = ROWS[name].make(ROWS[name], tmp_path / "source")
    assert not failed(verified(tmp_path, "model.pap", source=source, dtype="f32"))
    through = write_gguf(tmp_path / "output" / "model.pap")
    assert through.read_bytes() == write_gguf(source).read_bytes()
