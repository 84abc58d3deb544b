"""Published models in each dtype, run from the file alone, against transformers."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import build
from tokenizer_files import SAMPLES

from weightmill.formats.pap.read import read_decoder
from weightmill.runtime.decoder import Runner
from weightmill.sources.tokenizers.codec import Codec

pytestmark = [pytest.mark.hub, pytest.mark.slow]

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "0da7a48b0276d500ce5922fd2b33944091fc6c09",
}
PROMPT = (
    "The water mill stood by the river. Every morning the miller opened the gate, and the wheel "
    "began to turn. The farmers brought their grain, and he ground it into"
)
NEW_TOKENS = 8
TEXT = "\n".join(SAMPLES)
MOST_DIVERGENCE = {"f32": 1e-6, "f16": 1e-4, "q8": 2e-2}


@pytest.fixture(scope="module", params=MODELS, ids=lambda repo: repo.partition("/")[2])
def reference(request):
    """transformers' ids and logits over the prompt and its greedy continuation."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    repo, revision = request.param, MODELS[request.param]
    tokenizer = AutoTokenizer.from_pretrained(repo, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(repo, revision=revision, dtype=torch.float32)
    with torch.no_grad():
        prompt = torch.tensor([tokenizer.encode(PROMPT)])
        ids = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        logits = model(ids).logits[0].numpy()
    assert ids.shape[1] == prompt.shape[1] + NEW_TOKENS
    return SimpleNamespace(
        settings={"source": repo, "revision": revision, "keep_parts": False},
        tokenizer=tokenizer,
        as_published=PreTrainedTokenizerFast.from_pretrained(repo, revision=revision),
        ids=ids[0].tolist(),
        logits=logits,
    )


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """One cache for all builds, so that each source is hashed once."""
    folder = tmp_path_factory.mktemp("real")
    yield folder
    shutil.rmtree(folder)


def log_probabilities(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("dtype", MOST_DIVERGENCE)
def test_the_file_computes_what_transformers_does(work, reference, dtype):
    path = build(work, "model.pap", dtype=dtype, **reference.settings)
    model = read_decoder(path)
    logits = Runner(model).feed(reference.ids)
    theirs, ours = log_probabilities(reference.logits), log_probabilities(logits)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=-1).mean()
    assert divergence < MOST_DIVERGENCE[dtype]
    if dtype == "f32":
        assert np.abs(logits - reference.logits).max() < 1e-3
        codec = Codec(model.vocabulary)
        assert codec.encode(PROMPT) == reference.ids[:-NEW_TOKENS]
        # AutoTokenizer drops the digit split that SmolLM2's tokenizer.json has.
        assert codec.encode(TEXT) == reference.as_published.encode(TEXT)
        assert codec.decode(codec.encode(TEXT)) == TEXT
        assert model.vocabulary.chat_templates.get("default") == reference.tokenizer.chat_template
    if dtype == "f16":
        line = [sys.executable, "-m", "weightmill", "run", path, "-n", str(NEW_TOKENS)]
        result = subprocess.run([*line, "--prompt", PROMPT], capture_output=True, text=True)
        assert result.stdout == reference.tokenizer.decode(reference.ids) + "\n", result.stderr
