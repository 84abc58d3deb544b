import json
from pathlib import Path

import pytest
import yaml

from weightmill.configuration.files import read_config, section
from weightmill.configuration.models import settings_of_run
from weightmill.configuration.values import validate
from weightmill.errors import WeightmillError

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def read(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(path)


@pytest.mark.parametrize(
    "text", ["0123456", "2024_01_05", "2024-01-05", "1.10", "12e9", "no", "1:30"]
)
def test_text_stays_text(tmp_path, text):
    assert validate(read(tmp_path, f"revision: {text}\n")) == {"revision": text}


@pytest.mark.parametrize(
    "text",
    ["", "# later\n", "---\n", "{}", "weightmill:\nmine: 1", "source:\nadapter: ~\ndtype: ''"],
)
def test_no_settings(tmp_path, text):
    assert validate(read(tmp_path, text)) == {} == read_config(tmp_path / "missing.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsource: é😀\r\nexpert_layers: [10, 010]\r\nverify: No\r\n",
        json.dumps({"source": "é😀", "expert_layers": [10], "verify": False}, indent="\t"),
        "{source: é😀, expert_layers: 10, verify: off}",
        "source: mine\nsource: !env X\n" + ALIAS_BOMB + "base: &b {verify: no, source: x}\n"
        "weightmill:\n  <<: *b\n  source: é😀\n  expert_layers:\n  - 10\n",
        "__use_yte__: true\nsource: é😀\nexpert_layers: ?[5 + 5]\nverify: false\n",
    ],
    ids=["windows", "json", "flow", "section", "template"],
)
def test_forms(tmp_path, text):
    assert validate(read(tmp_path, text)) == {
        "source": "é😀",
        "expert_layers": [10],
        "verify": False,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dtype: q8\nsource: a\ndtype: f16\n", "line 3: dtype is given twice"),
        ("weightmill: {}\nweightmill: {}\n", "line 2: weightmill is given twice"),
        ('{"dtype": "q8", "dtype": "f16"}', "dtype is given twice"),
        (b"dtype: q8\nsource: caf\xe9\n", "line 2: This is not UTF-8"),
        ("dtype: q8".encode("utf-16"), "line 1: This is not UTF-8"),
        ("dtype: q8".encode("utf-16-le"), "line 1: YAML cannot hold the character U.0000"),
        ('dtype: q8\nsource: "C:\\models\\x"\n', "line 2: .*single quotes"),
        ('source: "C:\\Users"\n', "line 1: .*single quotes"),
        ('source: "C:\\temp"\n', "line 1: .*single quotes"),
        ("weightmill:\n\tdtype: q8\n", "line 2: .*not tabs"),
        ('source: "a\ndtype: q8\n', "line 1: This is not valid YAML"),
        ("dtype: q8\n---\ndtype: f16\n", "line 2: This is not valid YAML"),
        ("dtype=q8\n", "line 1: Expected settings"),
        ("weightmill: q8\n", "must hold settings"),
        ("source: !env MODEL\n", "line 1: The tag !env"),
        ("source: {{ model }}\n", "line 1: Expected a name"),
        (ALIAS_BOMB, "limit of 50,000 values"),
        ("source: &a [*a]\n", "limit of 64 levels"),
        ("source: " + "[" * 5000 + "]" * 5000, "limit of 64 levels"),
        ("[" * 200_000 + "]" * 200_000, "limit of 64 levels"),
        ("#" * (5 << 20), "over 4,194,304 bytes"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_name_the_file(tmp_path, content, message):
    with pytest.raises(WeightmillError, match=f"config.yaml.*{message}"):
        read(tmp_path, content)


def test_a_modules_config():
    ours = {"source": Path("a/b"), "revision": 7, "expert_layers": range(2), "adapter": None}
    expected = {"source": "a/b", "revision": "7", "expert_layers": [0, 1]}
    assert validate(section(ours)) == validate(section({"lr": 1, "weightmill": ours})) == expected


def test_the_command_line_over_a_named_file_over_the_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config").mkdir()
    Path("config/config.yaml").write_text("dtype: q8\nrevision: a\ncalibration: notes.txt\n")
    Path("other.yaml").write_text("lr: 1\nweightmill: {revision: 0123456, source: a}\n")
    config = yaml.safe_load(Path("other.yaml").read_text()) | {"source": 7, "imatrix": "m"}
    given = settings_of_run(config, ["--config", "source=007", "imatrix=m"], ["other.yaml"])
    assert given == {"dtype": "q8", "revision": "0123456", "source": "007", "imatrix": "m"}
