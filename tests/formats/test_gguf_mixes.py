"""Each tensor gets the type and the bytes that llama-quantize gives it."""

from dataclasses import replace

import pytest
from gguf_files import pieces_of, tensors_of, write_gguf
from gguf_sources import (
    dense,
    dry_run,
    entries_for,
    llama_quantize,
    low,
    shapes_of,
    sparse,
    write_matrix,
    write_model,
)
from support import settings_for

from weightmill.errors import WeightmillError
from weightmill.formats.gguf import encodings
from weightmill.formats.gguf.patterns import overrides
from weightmill.formats.gguf.source import open_gguf
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import MIXES
from weightmill.tensors.recipes.recipe import Recipe

FUSED = {"attn_qkv": (4, 256), "attn_output": (4, 256), "ffn_up": (4, 256), "ffn_down": (4, 256)}
SHARED = {"ffn_gate_inp_shexp": (1, 256), "ffn_up_shexp": (4, 256), "ffn_down_shexp": (4, 256)}
LATENT = {
    **{"attn_q_a": (4, 256), "attn_q_b": (4, 96), "attn_kv_a_mqa": (4, 256)},
    **{"attn_kv_b": (4, 512), "attn_k_b": (4, 4, 128), "attn_v_b": (4, 4, 512)},
}
RECURRENT = {
    **{"ssm_in": (4, 256), "ssm_conv1d": (256, 4), "ssm_norm": (2, 256), "ssm_out": (4, 512)},
    **{"shortconv.conv": (256, 3), "shortconv.in_proj": (4, 256), "attn_gate": (4, 256)},
    **{"ssm_ba": (4, 256), "time_mix_w1": (4, 256), "time_mix_key": (4, 256), "laurel_l": (4, 256)},
    **{"ffn_down": (4, 256)},
}
NEXTN = {"nextn.eh_proj": (4, 512), "nextn.embed_tokens": (4, 256), "nextn.enorm": (256,)}
T5 = dense() | {"attn_rel_b": (32, 4), "attn_o": (4, 256), "cross_attn_v": (4, 256)}
T5 |= {"cross_attn_k": (4, 256)}
ENCODER = {
    **{"position_embd.weight": (4, 256), "token_types.weight": (2, 256), "cls.weight": (4, 256)},
    **{"cls.output.weight": (1, 256), "per_layer_token_embd.weight": (4, 512)},
    **{"per_layer_model_proj.weight": (4, 256), "blk.0.ffn_down_exps.bias": (4, 256)},
}
MODELS = {
    "dense": (shapes_of([dense()] * 33), {}),
    "tied, with a key for each head": (
        shapes_of([dense()] * 7, tied=True),
        {"attention__head_count_kv": 4},
    ),
    "narrow": (shapes_of([dense(576, 1536)] * 17, 576, tied=True), {}),
    "70B": (shapes_of([dense()] * 80), {"attention__head_count_kv": 2}),
    "65B": (shapes_of([FUSED] * 80), {"attention__head_count_kv": 4}),
    "Qwen 72B": (shapes_of([FUSED] * 80), {"architecture": "qwen2", "attention__head_count_kv": 4}),
    "80 layers of another": (shapes_of([FUSED] * 80), {"architecture": "qwen3"}),
    "Falcon": (shapes_of([FUSED] * 32), {"architecture": "falcon"}),
    "8 experts": (shapes_of([sparse(8)] * 16), {"expert_count": 8}),
    "latent, shared experts and MTP": (
        shapes_of([dense() | LATENT, *[sparse(4, 256, 96) | SHARED | LATENT] * 16, NEXTN]),
        {"expert_count": 4},
    ),
    "hybrid": (
        shapes_of([RECURRENT, RECURRENT, dense()] * 6),
        {"attention__head_count_kv": [0, 0, 1] * 6},
    ),
    "T5": (
        shapes_of([T5] * 12, prefix="enc.blk") | shapes_of([T5] * 12, prefix="dec.blk"),
        {"architecture": "t5", "attention__relative_buckets_count": 32},
    ),
    "encoder": (shapes_of([FUSED] * 12, tied=True) | ENCODER, {"architecture": "bert"}),
}


# llama-quantize takes seconds to set up the grids of these. tests/kernels has their bytes.
SLOW_TO_START = ("iq1_s", "iq1_m", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs")


@pytest.fixture(autouse=True)
def any_shapes(monkeypatch):
    """The models here have only the shapes that decide a type."""
    monkeypatch.setattr("weightmill.formats.gguf.source.disagreement", lambda *_: None)


def ours(source, dtype, tensor_types=None, has_matrix=False):
    model = open_gguf(Sources(settings_for(source.parent, source=source)))
    return encodings.encodings(model, dtype, tensor_types, has_matrix)


@pytest.mark.parametrize("name", MODELS)
def test_the_types_are_those_of_a_dry_run(tmp_path, name):
    shapes, fields = MODELS[name]
    source = write_model(tmp_path / "source.gguf", low(shapes, 2), **fields)
    write_matrix(tmp_path / "imatrix.gguf", dict(list(entries_for(shapes).items())[:1]))
    for dtype in MIXES:
        assert ours(source, dtype) == dry_run(source, dtype), dtype
    for dtype in ("q5_0", "iq4_nl", "iq4_xs", "q4_k_m", "iq3_xxs"):
        theirs = dry_run(source, dtype, "--imatrix", "imatrix.gguf")
        assert ours(source, dtype, has_matrix=True) == theirs, dtype


@pytest.mark.parametrize(
    "patterns",
    [
        [r"blk\.[0-2]\.ffn_down=q8_0", r"blk\.1\.attn_v=F16"],
        [r"blk\.[0-9]{1,1}\.ATTN_Q=q2_k", "attn_q=Q6_K", "^output=q4_1", "embd=iq4_xs"],
        ["ffn_up=iq3_s", "attn_k=tq2_0", "ffn_down=mxfp4", "attn_output=iq1_m"],
    ],
)
def test_patterns_act_as_in_llama_quantize(tmp_path, patterns):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense(288)] * 17, 288)))
    options = [word for pattern in patterns for word in ("--tensor-type", pattern)]
    for dtype, separator in (("q4_k_m", ","), ("q3_k_m", " "), ("q8", ", ")):
        theirs = dry_run(source, "q8_0" if dtype == "q8" else dtype, *options)
        assert ours(source, dtype, separator.join(patterns)) == theirs


@pytest.mark.parametrize("dtype", [dtype for dtype in MIXES if dtype not in SLOW_TO_START])
def test_the_file_is_that_of_llama_quantize(tmp_path, dtype):
    shapes = low(shapes_of([dense(256, 96) | LATENT | SHARED, sparse(3)]), 2)
    source = write_model(tmp_path / "source.gguf", shapes, kind="bf16", expert_count=3)
    if dtype not in ("q2_k_s", "iq2_xxs", "iq3_xs"):
        theirs = llama_quantize(source, dtype).read_bytes()
        assert write_gguf(source, dtype=dtype).read_bytes() == theirs
    matrix = write_matrix(tmp_path / "imatrix.gguf", entries_for(shapes))
    theirs = llama_quantize(source, dtype, "--imatrix", matrix.name).read_bytes()
    ours = write_gguf(source, dtype=dtype, imatrix=matrix)
    if dtype == "mxfp4_moe":  # It has no use for the matrix, so ours does not name it.
        theirs = llama_quantize(source, dtype).read_bytes()
    assert ours.read_bytes() == theirs


@pytest.mark.parametrize("dtype", ["q8", "q4_0"])
def test_the_plain_types_leave_what_llama_quantize_leaves(tmp_path, dtype):
    shapes = low(shapes_of([FUSED | RECURRENT], tied=True) | ENCODER)
    source = write_model(tmp_path / "source.gguf", shapes, kind="f32")
    # A checkpoint's tensors, unlike a GGUF source's, do not come marked as kept.
    model = open_gguf(Sources(settings_for(tmp_path, source=source)))
    model = replace(model, tensors=[replace(t, always_f32=False) for t in model.tensors])
    left = {name for name, kind in encodings.encodings(model, dtype).items() if kind == "f32"}
    assert left == {name for name, kind in dry_run(source, "q8_0").items() if kind == "f32"}
    assert "per_layer_model_proj.weight" in left


def test_large_tensors_are_cut_without_changing_a_byte(tmp_path, monkeypatch):
    shapes = low(shapes_of([sparse(3)]), 7)
    source = write_model(tmp_path / "source.gguf", shapes, expert_count=3)
    matrix = write_matrix(tmp_path / "imatrix.gguf", entries_for(shapes))
    cases = [{"dtype": "f32"}, {"dtype": "q8"}, {"dtype": "q4_k_m", "imatrix": matrix}]
    whole = [write_gguf(source, **settings).read_bytes() for settings in cases]
    monkeypatch.setattr(encodings, "MOST_VALUES", 5 * 256)
    for settings, expected in zip(cases, whole, strict=True):
        assert write_gguf(source, **settings).read_bytes() == expected
        pieces = pieces_of(source, **settings)
        assert max(p.tensor.size for p in pieces if isinstance(p, Recipe)) == 5 * 256


def test_rows_that_fit_no_block_are_f16(tmp_path):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense(40, 256)], 40)))
    for dtype in ("q4_k_m", "q5_0"):
        types = {
            n: t.tensor_type.name for n, t in tensors_of(write_gguf(source, dtype=dtype)).items()
        }
        assert types["output.weight"] == types["blk.0.attn_q.weight"] == "F16"
        assert types["blk.0.ffn_down.weight"].startswith("Q")


@pytest.mark.parametrize(
    ("tensor_types", "message"),
    [
        ("attn_v=q8_0,mlp.down_proj=q6_k", r"mlp.down_proj .* matches no tensor.* blk.0.ffn_down"),
        ("attn_norm=q8_0", "matches no tensor that can be quantised"),
        ("attn_v", "not PATTERN=TYPE"),
        ("=q8_0", "not PATTERN=TYPE"),
        ("attn_v=q4_k_m", "q4_k_m is not the type of a tensor"),
        ("attn_(v=q8_0", "not a regular expression"),
        ("((.*)*)*x=q8_0", "takes too long"),
        ("attn_v=iq2_xs", "iq2_xs in tensor_types needs an importance matrix"),
    ],
)
def test_bad_patterns_are_refused(tmp_path, tensor_types, message):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense()])))
    with pytest.raises(WeightmillError, match=message):
        write_gguf(source, dtype="q4_k_m", tensor_types=tensor_types)


def test_a_pattern_behind_a_wider_one_is_reported(tmp_path, capsys):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense()])))
    assert ours(source, "f16", "attn=q8_0 attn_v=q6_k")["blk.0.attn_v.weight"] == "q8_0"
    assert "attn_v in tensor_types has no effect" in capsys.readouterr().err


def test_a_comma_inside_a_pattern_separates_nothing():
    found = overrides("a{1,2}=q8_0,b=f16 ,c=q6_K,")
    assert found == [("a{1,2}", "q8_0"), ("b", "f16"), ("c", "q6_k")]


def test_a_pattern_is_taken_as_typed_whatever_the_case(tmp_path):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense()])))
    types = ours(source, "f16", r"^\D+$=Q8_0 BLK\.\d\.Attn_V=q6_k attn_norm=f32")
    assert {name: kind for name, kind in types.items() if kind[0] == "q"} == {
        "token_embd.weight": "q8_0",
        "output.weight": "q8_0",
        "blk.0.attn_v.weight": "q6_k",
    }


def test_a_file_of_types_gives_the_file_of_llama_quantize(tmp_path):
    source = write_model(tmp_path / "source.gguf", low(shapes_of([dense()] * 2)))
    (types := tmp_path / "types.txt").write_text(
        "blk\\.1\\.attn_v=Q8_0\nffn_up=iq3_s ffn_down=tq1_0\n"
    )
    theirs = llama_quantize(source, "q4_k_m", "--tensor-type-file", types).read_bytes()
    assert write_gguf(source, dtype="q4_k_m", tensor_types=types).read_bytes() == theirs
