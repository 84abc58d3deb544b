"""mmproj.gguf, judged by llama.cpp's libmtmd against transformers' vectors."""

import functools
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers as tf
from encoder_models import change_json, put_json
from gguf_files import fields_of, tensors_of, write_gguf, write_pieces
from PIL import Image, ImageDraw
from support import VECTORS, build, current_llama_cpp, require, settings_for
from vision_models import IMAGES, MODELS, SIGLIP, seeing_model

from weightmill.comparison.changes import compare
from weightmill.comparison.summary import summarise
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.gguf import projector
from weightmill.formats.inputs import Sources
from weightmill.verification import torch_media
from weightmill.verification.checks import NotRun
from weightmill.verification.gguf.picture import check_picture, picture

TARGET, SMOLVLM = "mmproj.gguf", "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return functools.cache(lambda name: seeing_model(name, tmp_path_factory.mktemp("source")))


@pytest.fixture
def tiny(shared, tmp_path):
    return lambda name: shutil.copytree(shared(name), tmp_path / "source")


def judged(source, path=None, **given):
    require("llama-mtmd-cli")
    settings = settings_for(source.parent, source=source, **{"dtype": "f32", **given})
    sources = Sources(settings)
    path = path or write_pieces(source.parent / TARGET, projector.describe(sources, settings))
    return check_picture(path, sources, settings)


def shown(model, projector, picture, *arguments):
    command = [require("llama-mtmd-cli"), "-m", model, "--mmproj", projector, "--image", picture]
    options = ["-t", "1", "--temp", "0", "-c", "512", "-fa", "off", "--no-warmup", "-dev", "none"]
    done = subprocess.run(
        [*command, *options, "--no-mmproj-offload", *arguments],
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"GGML_NO_BACKTRACE": "1"},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


@pytest.mark.parametrize("judge", ["9222", "current"])
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_perceives_what_transformers_does(tiny, monkeypatch, capfd, name, judge):
    if judge == "current":
        monkeypatch.setenv("PATH", str(current_llama_cpp()), os.pathsep)
    if (name, judge) == ("gemma4_unified", "9222"):
        with pytest.raises(NotRun, match="too old"):
            judged(tiny(name))
        return
    finding, is_gemma4 = judged(tiny(name)), name.startswith("gemma4")
    assert not finding.faults
    assert finding.figures["picture_worst_error"] < 0.002
    assert ("sound_error" in finding.figures) == ("audio_config" in MODELS[name][2])
    assert finding.figures.get("sound_error", 0) < 0.005
    assert bool(finding.notes) == (is_gemma4 and judge == "9222")
    assert ("warning:" in capfd.readouterr().err) == is_gemma4


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("qwen3_vl", "Qwen2VL", {"patch_size": 4}),
        ("gemma4", "Gemma4", {"patch_size": 4}),
        ("mistral3", "Pixtral", {}),
    ],
)
def test_pictures_are_cut_as_transformers_processors_cut_them(shared, name, kind, options):
    pixels = picture(24, 48)
    processor = getattr(tf, f"{kind}ImageProcessorPil")(**IMAGES, **options, do_resize=False)
    theirs = processor(Image.fromarray(pixels), return_tensors="pt")
    model = tf.AutoModelForImageTextToText.from_pretrained(shared(name)).model
    normalised = (pixels / 255 - IMAGES["image_mean"]) / IMAGES["image_std"]
    for key, ours in torch_media.picture_inputs(model, normalised).items():
        unpadded = torch.as_tensor(theirs[key])[tuple(map(slice, ours.shape))]
        assert np.allclose(ours, unpadded, atol=1e-5), key


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", "BF16"), ("q4_k_m", "Q8_0")])
def test_a_quantised_dtype_keeps_eight_bits(tmp_path, tiny, dtype, stored):
    source = tiny("gemma3")
    path = build(tmp_path, TARGET, source=source, dtype=dtype)
    types = {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}
    assert types["v.blk.0.ffn_up.weight"] == stored
    assert types["mm.input_projection.weight"] == types["v.patch_embd.weight"] == "F32"
    assert judged(source, path).figures["picture_error"] < 0.03


@pytest.mark.parametrize("name", ["gemma4 clipped", "mistral3"])
def test_a_projector_is_built_compared_and_offered(tmp_path, tiny, name):
    source = tiny(name)
    exact = build(tmp_path, TARGET, source=source, dtype="f32")
    assert compare(str(source), str(exact), tmp_path)["same"]
    assert TARGET in summarise(str(source), tmp_path, with_targets=True)["targets"]


@pytest.mark.parametrize("name", ["qwen3_vl", "mistral3", "gemma4"])
def test_llama_mtmd_cli_takes_the_projector_with_its_text_model(tmp_path, tiny, name):
    source = tiny(name)
    Image.fromarray(picture(48, 64)).save(tmp_path / "waves.png")
    path = build(tmp_path, TARGET, source=source)
    chat = ("-p", "the mill", "-n", "1", "--chat-template", "chatml", "-v")
    assert "image decoded" in shown(write_gguf(source), path, tmp_path / "waves.png", *chat).stderr


def test_a_projector_that_prepares_pictures_otherwise_fails_the_check(tmp_path, tiny):
    source = tiny("qwen3_vl")
    path = build(tmp_path, TARGET, source=source)
    put_json(source / "preprocessor_config.json", IMAGES | {"image_std": [0.22, 0.3, 0.4]})
    assert "differ from the source's" in judged(source, path).faults[0]


@pytest.mark.parametrize(
    ("name", "section", "change", "words"),
    [
        ("qwen2_5_vl", "vision_config", {"window_size": 56}, "always takes 112"),
        ("qwen2_5_vl", "vision_config", {"fullatt_block_indexes": [0, 2]}, "every n-th"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [1, 0]}, "do not rise"),
        ("qwen3_vl", "vision_config", {"num_position_embeddings": 60}, "must be a square"),
        ("mistral3", "vision_config", {"rope_parameters": {"rope_theta": 5}}, "rope_theta is 5"),
        ("gemma4 clipped", "audio_config", {"attention_chunk_size": 4}, "always takes 12"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tiny, name, section, change, words):
    source = tiny(name)
    saved = json.loads((source / "config.json").read_bytes())[section]
    change_json(source / "config.json", **{section: saved | change})
    with pytest.raises(WeightmillError, match=words):
        judged(source)


def test_the_limits_on_a_pictures_size_are_carried(tmp_path, tiny):
    source = tiny("qwen3_5")
    put_json(
        source / "preprocessor_config.json", {"size": {"shortest_edge": 640}, "max_pixels": 6400}
    )
    fields = fields_of(build(tmp_path, TARGET, source=source))
    assert [fields[f"clip.vision.image_{end}_pixels"] for end in ("min", "max")] == [640, 6400]


def test_an_adapter_of_the_tower_is_merged(tmp_path, tiny):
    import peft
    from transformers import AutoModelForImageTextToText

    source = tiny("smolvlm")
    lora = peft.LoraConfig(target_modules=["q_proj", "fc1", "proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(source), lora)
    model.save_pretrained(tmp_path / "adapter")
    path = build(tmp_path, TARGET, source=source, adapter=tmp_path / "adapter", dtype="f32")
    assert compare(str(source), str(path), tmp_path)["relative_change"] > 0.01
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert not judged(source, path, adapter=tmp_path / "adapter").faults
    assert compare(str(tmp_path / "merged"), str(path), tmp_path)["relative_change"] < 1e-6


def test_the_image_processor_is_carried_or_refused(tmp_path, tiny):
    source = tiny("smolvlm")
    tiled = {"size": {"longest_edge": 96}, "rescale_factor": 1 / 510, "image_mean": 0.25}
    put_json(source / "processor_config.json", {"image_processor": tiled})
    fields = fields_of(build(tmp_path, TARGET, source=source))
    assert fields["clip.vision.preproc_image_size"] == 96
    assert (fields["clip.vision.image_mean"], fields["clip.vision.image_std"]) == (
        [0.5] * 3,
        [1] * 3,
    )
    for changes, message in (
        ({"max_image_size": {"longest_edge": 64}}, "max_image_size is 64"),
        ({"image_std": [1, 1]}, "one for each of 3 channels"),
        ({"image_std": [1, 1, 0]}, "image_std is 0"),
    ):
        put_json(source / "processor_config.json", {"image_processor": changes})
        with pytest.raises(WeightmillError, match=message):
            build(tmp_path, TARGET, source=source)


def test_a_tower_that_its_config_does_not_describe_is_refused(tmp_path, tiny):
    source = tiny("gemma3")
    change_json(source / "config.json", vision_config={**SIGLIP, "num_hidden_layers": 1})
    with pytest.raises(WeightmillError, match=r"encoder\.layers\.1.* no place"):
        build(tmp_path, TARGET, source=source)
    with pytest.raises(WrongTarget, match=r"(?s)no vision tower.*can give.*model\.gguf"):
        build(tmp_path, TARGET, source=VECTORS / "llama-gqa/source")


@pytest.mark.hub
def test_smolvlm_describes_a_picture(tmp_path):
    import gguf

    model, projector = (
        build(tmp_path, target, source=SMOLVLM, dtype="q8") for target in ("model.gguf", TARGET)
    )
    # The whole picture without its sixteen tiles, for the test's speed.
    longest = gguf.GGUFReader(projector, "r+").fields["clip.vision.preproc_image_size"]
    assert longest.contents() == 2048
    longest.parts[-1][0] = 0
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((100, 100, 400, 400), "red")
    picture.save(tmp_path / "circle.png")
    question = ("-p", "Describe the picture.", "-n", "20")
    answer = shown(model, projector, tmp_path / "circle.png", *question).stdout.lower()
    assert "red" in answer and "circle" in answer, answer
