"""Real models, against llama.cpp's converter, llama.cpp itself, and transformers.

vectors/gguf lists the name, type, shape and SHA-256 of each tensor that convert_hf_to_gguf.py
(llama.cpp f5e6915c2, as in llama-cpp-python 0.3.38) wrote for these revisions.
"""

import hashlib
import shutil
import subprocess

import gguf
import pytest
from gguf_files import write_gguf
from huggingface_hub import hf_hub_download
from models import tiny_model
from sentencepiece import SentencePieceProcessor
from support import VECTORS, build, require
from tokenizer_files import SAMPLES, vocabulary_in
from tokenizers import Tokenizer

from weightmill.runtime import llama_cpp
from weightmill.sources.tokenizers.codec import Codec

pytestmark = [pytest.mark.hub, pytest.mark.slow]

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
    "granite": (
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    ),
    "gpt2": ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"),
}
PROMPT = "The water mill stood by the river, and every morning"
NEW_TOKENS = 16


def listing(path):
    return sorted(
        f"{tensor.name} {tensor.tensor_type.name} {'x'.join(map(str, tensor.shape))} "
        + hashlib.sha256(tensor.data).hexdigest()
        for tensor in gguf.GGUFReader(path).tensors
    )


@pytest.fixture
def built(tmp_path):
    def make(model, dtype):
        repo, revision = MODELS[model]
        settings = {"source": repo, "revision": revision, "dtype": dtype, "keep_parts": False}
        return build(tmp_path / "work", "model.gguf", **settings)

    yield make
    shutil.rmtree(tmp_path / "work", ignore_errors=True)


@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
@pytest.mark.parametrize("model", ["smollm2", "granite"])
def test_tensors_are_those_of_llama_cpps_converter(built, model, dtype):
    expected = (VECTORS / "gguf" / f"{model}-{dtype}.txt").read_text().splitlines()
    assert listing(built(model, dtype)) == expected


def test_q4_0_is_that_of_llama_quantize(built):
    program = require("llama-quantize")
    exact = built("smollm2", "bf16")
    theirs = exact.with_name("theirs.gguf")
    subprocess.run([program, exact, theirs, "Q4_0", "1"], capture_output=True, check=True)
    assert listing(built("smollm2", "q4_0")) == listing(theirs)


@pytest.mark.parametrize("model", MODELS)
def test_llama_cpp_gives_the_same_ids_and_greedy_continuation(built, model):
    import torch
    from transformers import AutoModelForCausalLM

    program = require("llama-completion")
    repo, revision = MODELS[model]
    path = built(model, "f16")
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json", revision=revision))
    text = "\n".join(SAMPLES)
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text).ids

    options = ["-no-cnv", "--temp", "0", "-n", str(NEW_TOKENS), "-c", "128", "-t", "1"]
    command = [program, "-m", path, "-p", PROMPT, *options]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    reference = AutoModelForCausalLM.from_pretrained(repo, revision=revision, dtype=torch.float32)
    ids = torch.tensor([tokenizer.encode(PROMPT).ids])
    [expected] = reference.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False).tolist()
    assert len(expected) == ids.shape[1] + NEW_TOKENS
    assert printed.stdout.decode().strip() == tokenizer.decode(expected).strip()


@pytest.mark.parametrize("file", ["spiece.model", "tokenizer.json"])
def test_t5s_unigram_tokenizer(tmp_path, file):
    require(llama_cpp.TOKENIZE)
    source = tiny_model("llama", tmp_path / "source", vocab_size=32128)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).unlink()
    shutil.copyfile(hf_hub_download("google-t5/t5-small", file), source / file)
    if file == "spiece.model":
        expected = SentencePieceProcessor(str(source / file)).encode(list(SAMPLES))
    else:
        tokenizer = Tokenizer.from_file(str(source / file))
        expected = [tokenizer.encode(text, add_special_tokens=False).ids for text in SAMPLES]
    codec, path = Codec(vocabulary_in(source, 32128)), write_gguf(source)
    assert [codec.encode(text, special=False) for text in SAMPLES] == expected
    assert [llama_cpp.tokenize(path, text) for text in SAMPLES] == expected
