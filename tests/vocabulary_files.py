"""A tokenizer alone as a GGUF file, and the ids that llama.cpp gives with it."""

import json

from gguf import GGUFValue, GGUFValueType
from support import require, run

from weightmill.formats.gguf.header import pack_fields, pack_preamble, padding
from weightmill.formats.gguf.tokenizer import implied_name, tokenizer_fields


def vocabulary_gguf(path, vocabulary, pre_tokenizer=None):
    """Write the file, and return its fields."""
    names = {"general.architecture": "llama", "general.name": implied_name(vocabulary) or "test"}
    fields = {key: GGUFValue(value, GGUFValueType.STRING) for key, value in names.items()}
    fields |= tokenizer_fields(vocabulary, pre_tokenizer)
    data = pack_preamble(0, len(fields)) + pack_fields(fields)
    path.write_bytes(data + padding(len(data)))
    return {key.removeprefix("tokenizer.ggml."): field.value for key, field in fields.items()}


def llama_ids(path, text, program="llama-tokenize", framed=False):
    """llama-tokenize adds either both of them or, with no BOS, neither."""
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    flags = ["--no-escape", "--ids", "--log-disable", *["--no-bos"] * (not framed)]
    said = run([require(str(program)), "-m", path, "-f", prompt, *flags])
    return json.loads(said.text.splitlines()[-1])
