"""Each field that we write is changed in turn. Verification must fail, unless it is listed here."""

import copy
import json
import re
import struct

import numpy as np
import pytest
from family_rows import all_rows
from gguf import GGUFValue
from pap_files import put_together, take_apart
from planting import chat_model, edit_bytes, seeing_model, static_checks
from support import VECTORS, build, require, settings_for
from whisper_models import tiny_whisper

from weightmill.formats.gguf.header import (
    TensorInfo,
    copied_fields,
    pack_fields,
    pack_preamble,
    pack_tensor,
    padding,
    read_header,
)
from weightmill.formats.inputs import Sources
from weightmill.runtime import llama_cpp
from weightmill.verification import whisper as whisper_checks

GGUF_HARMLESS = r"general\.(name|file_type|quantization_version)|tokenizer\.chat_templates"
# Of a tokenizer that is no BPE, llama.cpp does not read the name of its pre-tokenizer.
UNREAD = "tokenizer.ggml.pre"
JSON_HARMLESS = r".*(transformers_version|_name_or_path|_from_model_config|out_dir|src_dir)"


def other(value):
    """A value of the same type that means something else."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return 1.5 * value + 0.25
    return 1 if value is None else value + ("x" if isinstance(value, str) else b"x")


def variants(value, path=()):
    """Copies that differ in one leaf, with its path. Of a long list or table, the ends stand in."""
    if not isinstance(value, dict | list):
        yield path, other(value)
        return
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys if len(keys) < 100 else (keys[0], keys[-1]):
        for where, changed in variants(value[key], (*path, key)):
            variant = copy.copy(value)
            variant[key] = changed
            yield where, variant


def unnoticed(path, contents, failing):
    """The names of those contents which pass when they stand at `path`."""
    original, passed, count = path.read_bytes(), set(), 0
    assert not failing()
    for name, content in contents:
        path.unlink()
        path.write_bytes(content)
        count += 1
        if not failing():
            passed.add(name)
    path.write_bytes(original)
    assert count
    return passed


def gguf_with(path, fields):
    header, data = read_header(path), path.read_bytes()
    start = min(info.offset for info in header.tensors)
    table = [TensorInfo(i.name, i.encoding, i.shape, i.offset - start) for i in header.tensors]
    front = pack_preamble(len(table), len(fields)) + pack_fields(fields)
    front += b"".join(map(pack_tensor, table))
    return front + padding(len(front)) + data[start:]


def changed_fields(path):
    fields = copied_fields(path, read_header(path))
    types = np.asarray(fields["tokenizer.ggml.token_type"].value) if UNREAD in fields else None
    for key, field in fields.items():
        value = field.value.tolist() if isinstance(field.value, np.ndarray) else field.value
        if key == "tokenizer.ggml.scores":  # the best normal token becomes the worst
            best = int(np.where(types == 1, value, -np.inf).argmax())
            changes = [[*value[:best], min(value) - 1, *value[best + 1 :]]]
        elif key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
            # The first token of each type. A row without a token may have any name.
            firsts = [list(types).index(kind) for kind in set(types) - {5}]
            new = other if key.endswith("tokens") else lambda kind: 1 if kind > 1 else 3
            changes = [[*value[:n], new(value[n]), *value[n + 1 :]] for n in firsts]
        elif key == "tokenizer.ggml.precompiled_charsmap":
            changes = [[*value[:-1], value[-1] ^ 1]]
        else:
            changes = [changed for _, changed in variants(value)]
        for changed in changes:
            new_field = GGUFValue(changed, field.type, field.sub_type)
            yield key, gguf_with(path, {**fields, key: new_field})


def walk_gguf(folder, target="model.gguf", **settings):
    path = build(folder, target, dtype="f32", model_name="Mill", **settings)
    failing = static_checks(folder, target, path, model_name="Mill", **settings)
    passed = unnoticed(path, list(changed_fields(path)), failing)
    is_bpe = read_header(path).fields.get("tokenizer.ggml.model") == "gpt2"
    return {key for key in passed if not re.fullmatch(GGUF_HARMLESS, key)} - {is_bpe or UNREAD}


def test_gguf_of_a_chat_model(tmp_path, chat):
    assert walk_gguf(tmp_path, source=chat) == set()
    written = read_header(tmp_path / "output/model.gguf").fields
    assert {"tokenizer.ggml.eot_token_id", "general.sampling.temp"} <= written.keys()


def test_gguf_with_sentencepiece(tmp_path):
    assert walk_gguf(tmp_path, source=VECTORS / "llama-gqa/source") == set()


@pytest.mark.parametrize("name", ["gemma3_text", "granitemoehybrid", "bert reranker", "t5"])
def test_gguf_of_other_families(tmp_path, name):
    row = all_rows()[name]
    assert walk_gguf(tmp_path, source=row.make(row, tmp_path / "source"), **row.settings) == set()


def test_projector(tmp_path):
    assert walk_gguf(tmp_path, "mmproj.gguf", source=seeing_model(tmp_path / "source")) == set()


def test_a_gguf_field_may_be_absent_only_if_llama_cpp_does_the_same(tmp_path):
    require(llama_cpp.EVALUATE)
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0}
    rope["original_max_position_embeddings"] = 128
    source = chat_model(tmp_path / "source", rope_parameters=rope)
    path = build(tmp_path, "model.gguf", source=source, dtype="f32")
    fields = copied_fields(path, read_header(path))
    without = {key: gguf_with(path, {k: fields[k] for k in fields if k != key}) for key in fields}
    failing = static_checks(tmp_path, "model.gguf", path, source=source)
    passed = unnoticed(path, without.items(), failing)
    text = "In 1848 the mill stood."
    expected = llama_cpp.evaluate(path, text)
    for key in passed:
        assert not re.search("token_id$|sampling|chat_template($|\\.)", key), key
        path.write_bytes(without[key])
        ids, logits = llama_cpp.evaluate(path, text)
        assert (ids, logits.tobytes()) == (expected[0], expected[1].tobytes()), key


def changed_paps(path):
    pap = take_apart(path.read_bytes())

    def changed(**parts):
        variant = copy.copy(pap)
        vars(variant).update(parts)
        return put_together(variant)

    for (key,), header in variants({**pap.header, "magic": 0}):
        yield key, changed(header={**header, "magic": b"PAP2" if key == "magic" else b"PAP1"})
    yield "mask", changed(mask=bytes([pap.mask[0] ^ 1]) + pap.mask[1:])
    for _, tokens in variants(pap.tokens):
        yield "tokens", changed(tokens=tokens)
    for _, merges in variants([list(pair) for pair in pap.merges[:2]]):
        yield "merges", changed(merges=merges + pap.merges[2:])
    if pap.metadata is None:
        return
    for where, metadata in variants(pap.metadata):
        yield where, changed(metadata=metadata)
    count, section = len(pap.tokens), pap.tokenizer
    yield "scores", changed(tokenizer=struct.pack("<f", 7) + section[4:])
    yield "types", changed(tokenizer=section[: 4 * count] + b"\1" + section[4 * count + 1 :])
    definition = json.loads(section[5 * count :])
    merges = definition["model"]["merges"]
    definition["model"]["merges"] = merges[:1]  # which stands in for the others
    for where, variant in variants(definition):
        variant = {**variant, "model": {**variant["model"]}}
        variant["model"]["merges"] = variant["model"]["merges"] + merges[1:]
        yield where, changed(tokenizer=section[: 5 * count] + json.dumps(variant).encode())


@pytest.mark.parametrize("version", [1, 2])
def test_pap(tmp_path, chat, tiny, version):
    settings = {"source": chat if version == 2 else tiny("parlz_gpt_moe"), "pap_version": version}
    path = build(tmp_path, "model.pap", **settings)
    failing = static_checks(tmp_path, "model.pap", path, **settings)
    passed = unnoticed(path, list(changed_paps(path)), failing)
    # pmai ignores the first, and the others bear on offsets in the text and on no id.
    offsets = {("pre_tokenizer", "trim_offsets"), ("decoder", "trim_offsets")}
    assert passed == ({"tie_weights"} if version == 1 else offsets)


def test_ncnn(tmp_path, chat):
    graph, _, tokenizer = (
        build(tmp_path, name, source=chat)
        for name in ("model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin")
    )
    lines = [line.split(" ") for line in graph.read_text().split("\n")]
    swaps = {"Add": "Sub", "Mul": "Div", "Div": "Mul", "Square": "Rsq", "Rsq": "Square"}

    def graphs():
        seen = set()
        for number, words in enumerate(lines):
            for place, word in enumerate(words):
                key, equals, value = word.rpartition("=")
                is_number = re.fullmatch(r"-?[\d.]+(e-\d+)?", value)
                if number < 2 or (words[0], place, value in swaps and value) not in seen:
                    seen.add((words[0], place, value in swaps and value))
                    new = other(json.loads(value)) if is_number else swaps.get(value, value + "x")
                    line = [*words[:place], f"{key}{equals}{new}", *words[place + 1 :]]
                    text = "\n".join(map(" ".join, [*lines[:number], line, *lines[number + 1 :]]))
                    yield "name" if number > 1 and place == 1 else (number, word), text.encode()

    failing = static_checks(tmp_path, "model.ncnn.param", graph, source=chat)
    assert unnoticed(graph, graphs(), failing) == {"name"}  # the runtime goes by blobs

    data = tokenizer.read_bytes()
    end = 12 + struct.unpack_from("<I", data, 8)[0]
    # The longest length; the score, length and text of a special token; those of a normal one.
    places = (3, 7, 8, 12, end + 3, end + 4, end + 8)
    flipped = ((n, data[:n] + bytes([data[n] ^ 0x40]) + data[n + 1 :]) for n in places)
    assert unnoticed(tokenizer, flipped, failing) == {3}  # it only sizes a buffer, and has grown


def test_whisper(tmp_path, monkeypatch):
    source = tiny_whisper(tmp_path / "source", encoder_layers=1, decoder_layers=1, d_model=8)
    path = build(tmp_path, "ggml-model.bin", source=source)
    sources = Sources(settings_for(tmp_path, source=source))
    model = whisper_checks.read_whisper(sources.source, sources.source.tensors)
    monkeypatch.setattr(whisper_checks, "read_whisper", lambda *_: model)  # once, for speed
    data, tokens = path.read_bytes(), 56 + 4 * 80 * 201
    # Each number of the header, the filters' shape, a filter, the token count and a token.
    places = (*range(0, 56, 4), 63, tokens, tokens + 4, tokens + 8)
    flipped = ((n, data[:n] + bytes([data[n] ^ 2]) + data[n + 1 :]) for n in places)
    failing = static_checks(tmp_path, "ggml-model.bin", path, source=source)
    assert unnoticed(path, flipped, failing) == set()


FP8 = {"source": VECTORS / "fp8-mtp/source"}
FOLDERS = {
    "bf16": FP8,
    "merged": {**FP8, "quantized": VECTORS / "fp8-mtp/quantized"},
    "experts": {
        "source": VECTORS / "experts/source",
        "expert_layouts": "files,buffers,blobs",
        "expert_layers": "1",
    },
}


@pytest.mark.parametrize("target", FOLDERS)
def test_folders(tmp_path, target):
    folder = build(tmp_path, target, **FOLDERS[target])
    failing = static_checks(tmp_path, target, folder, **FOLDERS[target])
    for path in sorted(folder.rglob("*.json")):
        # The entries of a table of tensors are alike, so the first of each kind stands in.
        kinds = {
            tuple("*" if "." in str(key) else key for key in where): json.dumps(variant).encode()
            for where, variant in variants(json.loads(path.read_bytes()))
        }
        passed = unnoticed(path, kinds.items(), failing)
        assert [key for key in passed if not re.fullmatch(JSON_HARMLESS, str(key[-1]))] == [], path
    if target == "bf16":
        shard = min(folder.glob("*.safetensors"))
        edit_bytes(
            shard, lambda data: data.__setitem__(slice(None), data.replace(b'"pt"', b'"tf"'))
        )
        assert failing()
