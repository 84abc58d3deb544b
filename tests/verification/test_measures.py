"""The pieces that every check stands on: bounds, differences, limits and memory."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import build

from weightmill.dtypes import NUMPY
from weightmill.formats.contents import Weight
from weightmill.settings import Settings
from weightmill.sources.checkpoints.fp8 import widen
from weightmill.tensors.recipes.tensor import constant
from weightmill.verification import memory, tools
from weightmill.verification.checks import run
from weightmill.verification.difference import difference
from weightmill.verification.document import document
from weightmill.verification.logits import LIMITS, UNLIMITED, WIDER, check_logits, limits_for
from weightmill.verification.tensors import check_tensors, layer_of
from weightmill.verification.widening import widened


def test_difference_equals_numpys_across_windows():
    old, noise = np.random.default_rng(0).standard_normal((2, 1500, 777), np.float32)
    new = old + noise * (noise > 2)
    found = difference(constant("a", old), constant("b", new))
    assert found.changed == np.count_nonzero(old != new)
    assert found.largest == np.abs(new - old).max()
    assert found.relative == pytest.approx(np.linalg.norm(new - old) / np.linalg.norm(old), 1e-4)


def test_difference_of_awkward_values():
    def compare(old, new, dtype):
        return difference(constant("a", np.array(old, dtype)), constant("b", np.array(new, dtype)))

    assert compare([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], "f4").changed == 0
    assert compare([1, 2], [1, np.nan], "f2").relative == math.inf
    assert compare([3e38], [1.5e38], "f4").relative == pytest.approx(0.5)
    assert compare([1 << 60], [(1 << 60) + 1], "i8").changed == 1
    assert compare([True], [False], "?").changed == compare([1j], [2j], "c8").changed == 1
    assert compare([], [], "f4").elements == 0


@pytest.mark.parametrize("codes", ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ"])
@pytest.mark.parametrize(
    ("shape", "scales", "block"),
    [
        *(((10, 12), scales, None) for scales in ((), (1,), (10, 1))),
        *(((3, 10, 12), scales, None) for scales in ((3,), (3, 10, 1))),
        ((10, 12), (3, 3), [4, 5]),
        ((3, 10, 12), (3, 3, 3), [4, 5]),
    ],
)
def test_three_routes_widen_fp8_alike(codes, shape, scales, block):
    from weightmill.verification.torch_models import state_dict

    random = np.random.default_rng(0)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    for scale in (random.random(scales, np.float32), random.integers(120, 130, scales, np.uint8)):
        tensors = {
            "m.weight": constant("m.weight", random.normal(0, 9, shape).astype(NUMPY[codes])),
            "m.weight_scale": constant("m.weight_scale", np.asarray(scale)),
            "m.input_scale": constant("m.input_scale", np.ones(1, np.float32)),
        }
        ours, builds = widened(tensors, config), widen(tensors, config)
        assert ours.keys() == builds.keys() == {"m.weight"}
        expected = builds["m.weight"].load().astype(np.float32)
        assert np.array_equal(ours["m.weight"].load().astype(np.float32), expected)
        assert np.array_equal(state_dict(ours)["m.weight"].float().numpy(), expected)


def logits_finding(reference, output, dtype, routed=False):
    ids = list(range(len(reference)))
    return check_logits(
        {"p": ids}, [reference], [output], (LIMITS | {"wider": WIDER})[dtype], routed=routed
    )


def test_figures_equal_torchs():
    import torch

    reference, noise = np.random.default_rng(0).standard_normal((2, 30, 50), np.float32)
    output = reference + 0.2 * noise + 100
    figures = logits_finding(reference, output, "f16").figures
    want, got = (torch.tensor(x).double().log_softmax(-1) for x in (reference, output))
    kl = torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)
    loss = torch.nn.functional.nll_loss(got[:-1], torch.arange(1, 30))
    assert figures["kl_divergence"] == pytest.approx(kl.item())
    assert figures["perplexity"] == pytest.approx(loss.exp().item())
    assert figures["top1_agreement"] == np.mean(reference.argmax(1) == output.argmax(1))
    assert figures["largest_logit_error"] < 1  # the shift of 100 changes no probability


def test_flat_logits_hide_no_fault_and_fake_none():
    reference, other = 1e-3 * np.random.default_rng(0).standard_normal((2, 30, 500))
    wrong = logits_finding(reference, other, "wider")
    assert wrong.figures["kl_divergence"] < 1e-5
    assert wrong.faults
    right = logits_finding(reference, reference + 0.1 * other, "wider")
    assert right.figures["top1_agreement"] < 0.9
    assert not right.faults


def test_one_rerouted_position_is_allowed_only_with_experts():
    reference, noise = np.random.default_rng(0).standard_normal((2, 30, 500))
    output = reference.copy()
    output[7] += 0.3 * noise[7]
    for dtype in ("f32", "f16"):
        assert logits_finding(reference, output, dtype).faults
        assert not logits_finding(reference, output, dtype, routed=True).faults
    three = dict.fromkeys("abc", range(30))
    assert check_logits(three, [reference] * 3, [output] * 3, LIMITS["f32"], routed=True).faults


def test_the_coarsest_encoding_sets_the_limits():
    assert limits_for("f32", "i32") is LIMITS["f32"]
    assert limits_for("f32", "f16") is LIMITS["f16"]
    assert limits_for("f32", "f16", "bf16") is limits_for("iq4_xs") is UNLIMITED


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("l12.moe.exp3.w1", ("", 12)),
        ("model.layers.61.mlp.experts.7.up_proj.weight", ("", 61)),
        ("transformer.h.3.attn.c_proj.weight", ("", 3)),
        ("encoder.blocks.2.attn.key.weight", ("encoder", 2)),
        ("lm_head", None),
    ],
)
def test_layer_of(name, place):
    assert layer_of(name) == place


def test_the_document_stays_small_when_very_many_tensors_fail():
    one, two = (constant("w", np.full(1, value, np.float32)) for value in (1, 2))
    names = [f"model.layers.{n}.mlp.experts.{e}.w" for n in range(61) for e in range(400)]
    wrong = dict.fromkeys(names[::2], Weight(two, "f32"))
    result = run("tensors", lambda: check_tensors(dict.fromkeys(names, one), wrong))
    assert result.figures["faulty_tensors"] == len(names)
    assert len(json.dumps(document("bf16", None, "", [result], {}, {}, {}), indent=1)) < 25_000


def test_a_large_tensor_is_checked_in_little_memory(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    save_file({"embed.weight": np.ones((20_000, 4096), np.float16)}, source / "model.safetensors")
    build(tmp_path, "bf16", source=source, keep_parts=False)
    script = """
import pathlib, sys
from weightmill.settings import Settings
from weightmill.formats.inputs import Sources
from weightmill.verification.verify import verify
settings = Settings(source=sys.argv[1], cache_dir=sys.argv[2])
assert verify("bf16", pathlib.Path("output/bf16"), Sources(settings), settings)["passed"]
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    line = [sys.executable, "-c", script, source, tmp_path / "cache"]
    peak = subprocess.run(line, cwd=tmp_path, capture_output=True, check=True).stdout
    assert int(peak) < 150_000  # kB, for a tensor of 164 MB


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/jobs/7", "", "memory.max", "anon"),
        ("4:memory:/jobs/7", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, monkeypatch, line, folder, limit, used):
    files = {
        "proc/self/cgroup": f"3:cpu:/\n{line}\n",
        "proc/meminfo": "MemTotal: 900000 kB\nMemAvailable: 800000 kB\n",
        f"cgroup/{folder}/jobs/7/{limit}": "max\n",
        f"cgroup/{folder}/jobs/{limit}": "5000\n",
        f"cgroup/{folder}/jobs/memory.stat": f"file 3000\n{used} 1200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")
    assert (memory.capacity(), memory.at_hand(None), memory.at_hand(77)) == (5000, 3800, 77)
    (tmp_path / "proc/self/cgroup").unlink()
    assert memory.at_hand(None) == 800000 * 1024


def test_installing_a_runtime_changes_what_is_available(tmp_path, monkeypatch):
    from importlib.metadata import version

    chosen = Settings(source="source", cache_dir="cache")
    monkeypatch.setenv("PATH", str(tmp_path))
    before = tools.available("model.gguf", chosen)
    assert (before["llama-results"], before["torch"]) == (None, version("torch"))
    (tmp_path / "llama-results").touch(0o755)
    assert tools.available("model.gguf", chosen)["llama-results"] is not None


def test_what_is_available_is_known_without_heavy_imports():
    script = """
import sys
from weightmill.settings import Settings
from weightmill.verification.tools import available
assert "safetensors" in available("merged", Settings(source="source", cache_dir="cache"))
assert "whisper-cli" in available("ggml-model.bin", Settings(source="source", cache_dir="cache"))
assert not {"numpy", "gguf", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
