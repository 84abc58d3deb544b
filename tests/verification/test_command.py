"""weightmill verify, on our files and on those of llama.cpp's and whisper.cpp's own tools."""

import json
import shutil
import subprocess

import pytest
from adapters import save_merged, tiny_adapter
from calibrating import calibrated
from planting import edit_bytes, edit_json, edited, rewrite_gguf
from support import VECTORS, build, require, weightmill
from whisper_models import tiny_whisper

from weightmill.cli.main import main
from weightmill.targets import verified_with

FP8 = VECTORS / "fp8-mtp"


@pytest.fixture
def verify(capsys):
    """The exit status and what was printed. Unless `fully`, no model is run."""

    def run(file, source, *flags, fully=False):
        capsys.readouterr()
        small = [] if fully else ["--verify-memory", "1MB", "--allow-incomplete"]
        status = main(["verify", *map(str, (file, "--source", source, *flags)), *small])
        printed = capsys.readouterr()
        return status, printed.out if "--json" in flags else printed.out + printed.err

    return run


def alone(path, folder, name=None):
    """A copy without its provenance."""
    folder.mkdir(exist_ok=True)
    return (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / (name or path.name))


@pytest.mark.parametrize(("target", "dtype"), [("model.gguf", "q4_0"), ("model.pap", "q8")])
def test_the_file_shows_its_format_and_dtype(tmp_path, chat, verify, target, dtype):
    require("llama-results")
    path = alone(build(tmp_path, target, source=chat, dtype=dtype), tmp_path / "else", "download")
    status, text = verify(path, chat, "--json", fully=True)
    document = json.loads(text)
    assert (status, document["target"], document["dtype"]) == (0, target, dtype)
    assert document["complete"]

    other = edited(chat, tmp_path / "other", lambda t: t["model.norm.weight"].neg_())
    status, text = verify(path, other)
    assert (status, "model.norm.weight in the source" in text) == (1, True)
    edit_bytes(path, lambda content: content.__delitem__(slice(200, None)))
    status, text = verify(path, chat)
    assert (status, "truncated" in text) == (1, True)


@pytest.mark.parametrize("target", ["model.gguf", "model.pap", "model.ncnn.param"])
def test_a_shorter_context_must_be_recorded_or_stated(tmp_path, chat, verify, target):
    paths = [build(tmp_path, n, source=chat, context_length=100) for n in verified_with(target)]
    assert verify(paths[0], chat)[0] == 0
    moved, *_ = [alone(path, tmp_path / "else") for path in paths]
    assert verify(moved, chat)[0] == 1
    assert verify(moved, chat, "--context-length", "100")[0] == 0


def test_folders_show_their_settings(tmp_path, verify):
    source, packing = VECTORS / "experts/source", {"expert_bits": 3, "expert_layers": "1"}
    experts = build(tmp_path, "experts", source=source, expert_layouts="blobs", **packing)
    assert verify(alone(experts, tmp_path / "else"), source)[0] == 0
    merged = build(tmp_path, "merged", source=FP8 / "source", quantized=FP8 / "quantized")
    moved = alone(merged, tmp_path / "else")
    assert verify(moved, FP8 / "source", "--quantized", FP8 / "quantized")[0] == 0
    assert verify(moved, FP8 / "source")[0] == 1  # as a bf16 folder


def test_what_peft_merged_and_transformers_saved(tmp_path, tiny, verify):
    source, adapter = tiny("llama"), tmp_path / "adapter"
    model = tiny_adapter(source, adapter, target_modules=["q_proj", "down_proj"])
    merged = save_merged(model, source, tmp_path / "merged")
    for file in (merged, build(tmp_path, "model.gguf", source=merged, dtype="f32")):
        status, text = verify(file, source, "--adapter", adapter, fully=True)
        assert status == 0, text
        assert verify(file, source)[0] == 1
    edit_json(merged / "config.json", lambda config: config.update(sliding_window=8))
    assert "sliding_window is 8" in verify(merged, source, "--adapter", adapter)[1]


def test_a_split_file_of_llama_quantize(tmp_path, chat, verify):
    exact, whole = build(tmp_path, "model.gguf", source=chat, dtype="f16"), tmp_path / "q5.gguf"
    subprocess.run([require("llama-quantize"), exact, whole, "q5_1", "1"], capture_output=True)
    split = [require("llama-gguf-split"), "--split-max-tensors", "5", whole, tmp_path / "q5"]
    subprocess.run(split, capture_output=True, check=True)
    first, second, last = sorted(tmp_path.glob("q5-*.gguf"))
    for source in (chat, exact):
        status, text = verify(second, source, fully=True)
        assert (status, "passed every check" in text) == (0, True), text
    edit_bytes(last, lambda content: content.__setitem__(slice(-99, None), bytes(99)))
    assert verify(first, chat)[0] == 1
    second.unlink()
    status, text = verify(first, chat)
    assert (status, f"{second.name} is missing" in text) == (1, True)


def test_a_fitted_file_verifies(tmp_path, chat, verify):
    require("llama-results")
    statistics = calibrated(tmp_path / "measured", chat).folder
    path = build(tmp_path, "model.gguf", source=chat, dtype="fit-q4_k_m", calibration=statistics)
    status, text = verify(path, chat, "--json", fully=True)
    assert (status, json.loads(text)["dtype"]) == (0, "fit-q4_k_m"), text
    unmarked = rewrite_gguf(path, tmp_path / "unmarked.gguf", **{"quantize.fit.type": None})
    assert "not the nearest" in verify(unmarked, chat)[1]


def test_what_other_converters_add_and_leave_out(tmp_path, chat, verify):
    habits = {
        "llama.attention.key_length": None,
        "tokenizer.ggml.add_bos_token": None,
        "tokenizer.ggml.pre": "olmo",
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.of_the_future": True,
        "general.size_label": "1M",
    }
    ours = build(tmp_path, "model.gguf", source=chat)
    status, text = verify(rewrite_gguf(ours, tmp_path / "theirs.gguf", **habits), chat)
    assert (status, "does not know tokenizer.ggml.of_the_future" in text) == (0, True), text


def test_a_file_of_whisper_quantize(tmp_path, verify):
    source = tiny_whisper(tmp_path / "source", encoder_layers=1, decoder_layers=1, d_model=32)
    ours, theirs = build(tmp_path, "ggml-model.bin", source=source), tmp_path / "q5.bin"
    subprocess.run([require("whisper-quantize"), ours, theirs, "q5_0"], capture_output=True)
    status, text = verify(theirs, source)
    assert (status, "incomplete. Not run: transcript" in text) == (0, True), text
    assert verify(theirs, source, fully=True)[0] == 3


def test_errors_are_not_verdicts(tmp_path, chat, verify):
    path = build(tmp_path, "model.gguf", source=chat)
    (tmp_path / "notes.txt").write_text("not a model")
    for file, source, words in (
        (tmp_path / "absent.gguf", chat, "There is no folder or file"),
        (tmp_path / "notes.txt", chat, "none of the formats"),
        (path, tmp_path / "absent", "absent"),
        (path, "", "--source is empty"),
    ):
        status, text = verify(file, source)
        assert (status, text.startswith("error: "), words in text) == (2, True, True), text


def test_as_a_process_it_writes_nothing(tmp_path, chat):
    path, empty = build(tmp_path, "model_tokenizer.bin", source=chat), tmp_path / "empty"
    empty.mkdir()
    done = weightmill(empty, "verify", path, "--source", chat, "--verify-memory", "1MB")
    assert "passed every check" in done.text
    assert list(empty.iterdir()) == []
