"""mmproj.gguf, judged by llama-mtmd-cli against transformers' image features."""

import os
import re
import subprocess

import numpy as np
import pytest
from encoder_models import TOWER, change_json, put_json, tiny_multimodal
from gguf_files import fields_of, tensors_of, write_gguf
from PIL import Image, ImageDraw
from support import VECTORS, build, require
from tokenizers import Tokenizer

from weightmill.comparison.changes import compare
from weightmill.comparison.summary import summarise
from weightmill.errors import WeightmillError, WrongTarget

TARGET, SMOLVLM = "mmproj.gguf", "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 324,
    "pad_token_id": None,
}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
IMAGES = {"image_mean": MEAN, "image_std": STD, "do_image_splitting": False}
MODELS = {
    "gemma3": ("gemma3", {"mm_tokens_per_image": 16, "vision_config": TOWER}),
    "smolvlm": ("smolvlm", {"scale_factor": 4, "vision_config": TOWER}),
    "idefics3, square": ("idefics3", {"vision_config": {**TOWER, "intermediate_size": 64}}),
}


def tiny(name, folder):
    model_type, config = MODELS[name]
    tiny_multimodal(model_type, folder, spread=0.1, text_config=TEXT, **config)
    put_json(folder / "preprocessor_config.json", IMAGES)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["\n\n", "<fake_token_around_image>", "<global-img>"])  # around tiles
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def shown(model, projector, picture, *arguments):
    command = [require("llama-mtmd-cli"), "-m", model, "--mmproj", projector, "--image", picture]
    options = ["-t", "1", "--temp", "0", "-c", "512", "-fa", "off", "--no-warmup", "-dev", "none"]
    done = subprocess.run(
        [*command, *options, "--no-mmproj-offload", *arguments],
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1", "GGML_NO_BACKTRACE": "1"},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def feature_error(source, projector, folder):
    """llama.cpp prints both ends of the first vector, and the moments of them all."""
    import torch
    from transformers import AutoModelForImageTextToText

    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "noise.png")
    chat = ("-p", "the mill", "-n", "1", "--chat-template", "chatml", "-v")
    log = shown(write_gguf(source), projector, folder / "noise.png", *chat).stderr
    assert log.count("=== END") == 1  # no tiles
    log = log.partition("=== MTMD_DEBUG_EMBEDDINGS ===")[2].partition("=== END")[0]
    ours = np.array(re.findall(r"(?<![\d.])-?\d+\.\d{6}(?![\d.])", log), float)[:36]

    model = AutoModelForImageTextToText.from_pretrained(source).requires_grad_(False)
    values = torch.tensor((pixels / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
    values = values if model.config.model_type == "gemma3" else values[None]
    found = model.model.get_image_features(values).pooler_output[0].numpy()
    moments = [found.mean(), found.std(), found.min(), found.max()]
    return np.abs(ours - [*found[0, :16], *found[0, -16:], *moments]).max() / found.std()


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_sees_what_transformers_sees(tmp_path, name, capfd):
    source = tiny(name, tmp_path / "source")
    exact = build(tmp_path, TARGET, source=source, dtype="f32")
    assert "does not know" not in capfd.readouterr().err
    assert feature_error(source, exact, tmp_path) < 0.01
    assert compare(str(source), str(exact), tmp_path)["same"]
    assert TARGET in summarise(str(source), tmp_path, with_targets=True)["targets"]


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", "BF16"), ("q4_k_m", "Q8_0")])
def test_a_quantised_dtype_keeps_eight_bits(tmp_path, dtype, stored):
    source = tiny("gemma3", tmp_path / "source")
    path = build(tmp_path, TARGET, source=source, dtype=dtype)
    types = {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}
    assert types["v.blk.0.ffn_up.weight"] == stored
    assert types["mm.input_projection.weight"] == types["v.patch_embd.weight"] == "F32"
    assert feature_error(source, path, tmp_path) < 0.1


def test_an_adapter_of_the_tower_is_merged(tmp_path):
    import peft
    from transformers import AutoModelForImageTextToText

    source = tiny("smolvlm", tmp_path / "source")
    lora = peft.LoraConfig(target_modules=["q_proj", "fc1", "proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(source), lora)
    model.save_pretrained(tmp_path / "adapter")
    path = build(tmp_path, TARGET, source=source, adapter=tmp_path / "adapter", dtype="f32")
    assert compare(str(source), str(path), tmp_path)["relative_change"] > 0.01
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert compare(str(tmp_path / "merged"), str(path), tmp_path)["relative_change"] < 1e-6


def test_the_image_processor_is_carried_or_refused(tmp_path):
    source = tiny("smolvlm", tmp_path / "source")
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


def test_a_tower_that_its_config_does_not_describe_is_refused(tmp_path):
    source = tiny("gemma3", tmp_path / "source")
    change_json(source / "config.json", vision_config={**TOWER, "num_hidden_layers": 1})
    with pytest.raises(WeightmillError, match=r"encoder\.layers\.1.* no place"):
        build(tmp_path, TARGET, source=source)
    with pytest.raises(WrongTarget, match=r"(?s)neither a SmolVLM.*can give.*model\.gguf"):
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
