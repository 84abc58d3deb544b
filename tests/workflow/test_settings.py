import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator
from projects import NATIVE, PAP, assert_published, copy_of, native_sha256
from support import ROOT, settings_for, snakemake

from weightmill.configuration.models import Models, as_typed, overlay
from weightmill.configuration.values import SETTINGS, kind_of, schema, settings_help, validate
from weightmill.errors import WeightmillError
from weightmill.targets import TARGETS, prerequisites

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("dtype", "torch.float16", "f16"),
        ("dtype", " Q8_0 ", "q8"),
        ("dtype", "Q4_K", "q4_k_m"),
        ("pap_version", 2, "2"),
        ("max_shard_size", "1.5 GiB", 3 << 29),
        ("max_shard_size", "500MB", 500_000_000),
        ("expert_bits", "8.0", 8),
        ("expert_layers", "7, 0-2", (0, 1, 2, 7)),
        ("expert_layers", 3, (3,)),
        ("expert_projections", ["down", "gate"], ("gate_proj", "down_proj")),
        ("keep_parts", "No", False),
        ("adapter", "", None),
        ("source", "owner/model", "owner/model"),
        ("context_length", "4_096", 4096),
        ("context_length", "0x100", 256),
        ("max_file_size", "5.0e+9", 5_000_000_000),
        ("quants", "Q4_K_M, q8_0,q4_k,F16", ("q4_k_m", "q8", "f16")),
        ("tensor_types", r"blk\.[0-9]{1,2}\.\D+=Q8_0,x=f16", r"blk\.[0-9]{1,2}\.\D+=Q8_0,x=f16"),
        ("tensor_types", ["b{1,2}=q8_0", {"a": "f16"}], "b{1,2}=q8_0 a=f16"),
        ("tensor_types", {"b": "q8_0", "a": "f16"}, "b=q8_0 a=f16"),
        ("tensor_types", [], None),
        ("model_name", " Acme 1.5B ", "Acme 1.5B"),
        ("dtype", "FIT-Q4_K", "fit-q4_k_m"),
        ("quants", "fit-2.2GB, q8_0, fit-4.50bpw", ("fit-2.2gb", "q8", "fit-4.50bpw")),
        ("accept", "Tokenization,token_types", ("token_types", "tokenization")),
        ("accept", [], ()),
        ("max_kl", ".05", 0.05),
        ("max_kl", 5e-05, 0.00005),
        ("device", "CUDA:1", "cuda:1"),
        ("evaluation", "None", "none"),
        ("system", " Be brief.\n", " Be brief.\n"),
    ],
)
def test_spellings(tmp_path, name, given, value):
    assert getattr(settings_for(tmp_path, **{name: given}), name) == value


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model_name": "acme/1B"}, "leave out slashes"),
        ({"model_name": ".."}, "leading dot"),
        ({"model_name": "a\nb"}, "control character"),
        ({"imatrix": "a", "calibration": "b"}, "both set"),
        ({"tensor_types": {"attn_v": None}}, "such as attn_v=q8_0"),
        ({"quants": "q8,q9"}, "quants=q8,q9 is not valid"),
        ({"context_length": "1.5"}, "whole number"),
        ({"context_length": True}, "whole number"),
        ({"revision": 1.10}, "put it in quotes"),
        ({"pap_version": "v2"}, "one of auto, 1, 2"),
        ({"expert_layouts": "compute_buffers"}, "some of files, buffers, blobs"),
        ({"dtype": "fit-4.5"}, "such as fit-q4_k_m"),
        ({"dtype": "fit-q9"}, "such as fit-q4_k_m"),
        ({"accept": "everything"}, "some of token_types"),
        ({"device": "gpu"}, "one of cpu, cuda"),
        ({"scheme": "fp8"}, "one of fp8_dynamic"),
        *(({"max_kl": bad}, "such as 0.05") for bad in (0, -1, "0,05", "nan", float("inf"), True)),
        ({"model": "a"}, "Did you mean source"),
        ({"quantize": "a"}, "Did you mean dtype"),
        ({"Keep-Parts": "a"}, "Did you mean keep_parts"),
        *(({far: "a"}, "--help") for far in ("quantization", "bits", "threads", "lora", "output")),
    ],
)
def test_refusals(given, message):
    with pytest.raises(WeightmillError, match=message):
        validate(given)


def test_what_we_accept_satisfies_the_schema():
    judge, accepted = Draft202012Validator(schema()), set()
    values = ["q8", "embed", "a b", 0, 1, 32, 4, -1, 2.5, True, [], [-1], [[1]], {"a": {}}]
    words = ["cpu", "w4a16"]
    for name, value in product(schema()["properties"], [*values, "files", "up", "bf16", *words]):
        with suppress(WeightmillError):
            judge.validate(validate({name: value}))
            accepted.add(name)
    assert accepted == set(schema()["properties"])


def test_reading_settings_without_a_sheet_imports_no_large_library(tmp_path):
    shutil.copytree(STORED / "config", tmp_path / "config")
    program = (
        "import sys; from weightmill.configuration.models import Models, settings_of_run;"
        "assert Models(settings_of_run({}, [])).main;"
        "assert not {'numpy', 'pandas', 'jsonschema'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("flag", [["--config", "{}="], ["--config={}=''"], ["-C{}= "]])
def test_an_empty_value_on_the_command_line(flag):
    for name in schema()["properties"]:
        with pytest.raises(WeightmillError, match=f"{name}= has no value"):
            as_typed({name: None}, [word.format(name) for word in flag])


def test_all_bad_settings_are_reported_together(tmp_path):
    with pytest.raises(WeightmillError) as refusal:
        settings_for(tmp_path, soruce="a", dtype="q9", expert_bits=7, max_shard_size="big")
    for words in ("Did you mean source?", "dtype=q9", "2, 3, 4, 5, 6, 8", "such as 5GiB"):
        assert words in str(refusal.value)


def test_a_folder_that_exists_comes_before_a_hub_id(tmp_path):
    (tmp_path / "owner" / "model").mkdir(parents=True)
    assert settings_for(tmp_path, source="owner/model").source == str(tmp_path / "owner" / "model")


def test_text_is_taken_as_it_was_typed():
    parsed = {"source": {"a": ""}, "revision": 1.2e10, "mtp_prefix": 7, "expert_bits": 4}
    words = ["--config", "source={a}", "revision=12e9", "mtp_prefix='007'", "expert_bits=4"]
    typed = as_typed(parsed, [*words, "--resources", "revision=1"])
    assert typed == {"source": "{a}", "revision": "12e9", "mtp_prefix": "007", "expert_bits": 4}


def test_every_config_flag_counts():
    words = ["--config", "source=a", "verify=no", "--config", "dtype=q8"]
    assert as_typed({"dtype": "q8"}, words) == {"source": "a", "verify": "no", "dtype": "q8"}


def test_schema_help_and_docs_follow_the_settings():
    stored = yaml.safe_load((ROOT / "config" / "config.schema.yaml").read_text())
    assert stored == json.loads(json.dumps(schema())), "run dev/update-schema"
    assert set(kind_of("targets").item.notes["choices"]) == set(TARGETS)
    assert re.search(r"^  quants +the types of a release .default: q8,q6_k,", settings_help(), re.M)
    table = (ROOT / "docs" / "settings.md").read_text()
    rows = re.findall(r"^\| (`.+?`) \|", table, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(rows))) >= set(SETTINGS)


def test_tensor_types_from_a_file(tmp_path):
    (tmp_path / "lr=3.txt").write_bytes(
        b"\xef\xbb\xbf# mine\r\nattn_v=Q8_0 # wide\r\n\r\nb{1,2}=f16"
    )
    assert settings_for(tmp_path, tensor_types="lr=3.txt").tensor_types == "attn_v=Q8_0 b{1,2}=f16"
    (tmp_path / "empty.txt").write_text("# later\n")
    for name, message in {"empty.txt": "holds no PATTERN", "gone.txt": "not a file"}.items():
        with pytest.raises(WeightmillError, match=message):
            settings_for(tmp_path, tensor_types=name)


def test_a_stored_config_and_sheet_with_a_byte_order_mark_and_crlf(tmp_path):
    copy_of(NATIVE, tmp_path / "checkpoint")
    shutil.copytree(STORED / "config", tmp_path / "config")
    for path in (tmp_path / "config").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    snakemake(tmp_path, "all", "sheet")
    assert assert_published(tmp_path / PAP) == native_sha256("q8")
    assert assert_published(tmp_path / "output" / "wide" / "model.pap") == native_sha256("f32")


def test_a_path_variable_in_the_output_folder_is_refused():
    with pytest.raises(WeightmillError, match="output_dir holds <old>"):
        Models({"output_dir": "runs/llama <old>"})


def test_a_matrix_may_stand_beside_statistics_but_not_beside_a_text(tmp_path):
    both = settings_for(tmp_path, imatrix="m.gguf", calibration=tmp_path)
    assert prerequisites(TARGETS["release"], replace(both, quants=("q4_0", "fit-q4_0"))) == {}
    assert overlay({"imatrix": "m"}, {"calibration": str(tmp_path)}).keys() >= {"imatrix"}
    assert overlay({"imatrix": "m"}, {"calibration": "a.txt"}) == {"calibration": "a.txt"}
