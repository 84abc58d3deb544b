import csv
import json

import pytest
from projects import LLAMA, NATIVE, assert_published, copy_of, edit_tensor, native_sha256
from support import snakemake

from weightmill.configuration.models import Models
from weightmill.configuration.sheet import read_sheet
from weightmill.errors import WeightmillError
from weightmill.targets import TARGETS

CLEAN = "name\tsource\tdtype\nNA\tmy model\tq8\n007\t\tf16\n"


def write_sheet(folder, *rows):
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config" / "models.tsv").write_text("".join(f"{row}\n" for row in rows))


def summary(folder):
    with open(folder / "output" / "summary.tsv", newline="") as file:
        return {(row["name"], row["target"]): row for row in csv.DictReader(file, delimiter="\t")}


def read(tmp_path, content):
    path = tmp_path / "models.tsv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sheet(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", "; "),
        CLEAN.replace("\n", "\t\t\n"),
        "Our models, by name of team\n\n" + CLEAN.replace("\n", "\n\n\t\t\n"),
        "sep=;\n" + CLEAN.replace("\t", ";").rstrip(),
        '"Name","SOURCE"," Dtype "\n"NA","my model","q8"\n# resting,,\n"007","","f16"\n',
        "name,source,dtype,Notes\nNA,my model,q8,best\n,,,later\n007,,f16,\n",
        f"```\n{CLEAN}```\n",
        "dtype\tname\tsource\nq8\tNA\tmy model\nf16\t007\n",
        'name\tsource\tdtype\tnotes\nNA\tmy model\tq8\t"best" on a 5" screen\n007\t\tf16\t3"\n',
        'name,source,dtype,notes\nNA,my model,q8,"one, ""two""\nthree, four"\n007,,f16,\n',
        "notes\tname\tsource\tdtype\n#1 pick\tNA\tmy model\tq8\n#old\t007\t\tf16\nx\t#off\n# end\n",
        "name\tsource\tdtype\tnotes\nNA\tmy model\tq8\ta\u2028b\x0cc\n007\t\tf16\n",
        'name\tsource\tdtype\tnotes\nNA\tmy model\tq8\t"a\tb"\n007\t\tf16\n',
        "# columns: dtype, name\n" + CLEAN + "# a\tb\tc\td\te\n",
    ],
)
def test_a_sheet_as_people_save_it(tmp_path, text):
    rows = {row.name: (row.cells, row.refusal) for row in read(tmp_path, text)}
    assert rows == {
        "NA": ({"source": "my model", "dtype": "q8"}, None),
        "007": ({"dtype": "f16"}, None),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row"),
        ("model\tsource\na\tb\n", "no header row"),
        ("name\tdtpye\na\tq8\n", "Did you mean dtype"),
        ("name\tdtype\tDType\na\tq8\tf16\n", "two dtype columns"),
        ("name\toutput_dir\na\tb\n", "cannot be a column"),
        ("name\t\na\tq8\n", "line 2: column 2 has the value"),
        ("name\na\nA\n", "lines 2 and 3 are both named"),
        ("name\tdtype\na\tq8\textra\n", "line 2: column 3 has the value 'extra'"),
        ("name  source\na  b\n", "Put tabs or commas"),
        ('name\tnotes\na\t"best\nb\tgood\n', "line 2: A cell starts with"),
        ('name\tnotes\na\tx\nb\t"good', "line 3: A cell starts with"),
        ('name\tnotes\na\t"\nb\t"\nc\tx\n', "line 2: A cell starts with"),
        ('t\n\nname,dtype,notes\na,q8,"best\nb,q8,of all"\n', "line 4: A cell starts with"),
        ('notes,name\n"best,a\nof all",b\n', "line 2: A cell starts with"),
        ('name,notes\na,"' + "b,c\n" * 40_000, "line 2: A cell starts with"),
        ("name\na\0b\n", "NUL character"),
        ("name" + "," * 20_000 + "\n" * 2000, "limit of 10,000,000 cells"),
        (b"name\na\ncaf\xe9\n", "line 3: This is not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_sheet_that_cannot_be_read(tmp_path, content, message):
    with pytest.raises(WeightmillError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "name",
    [
        "Model.pap.sha256",
        "summary.tsv",
        "../up",
        ".",
        "{a}",
        "",
        "llama <old>",
        "model.gguf.steps",
        "mlx.steps",
        "a" * 201,
    ],
)
def test_a_name_that_cannot_be_a_folder(tmp_path, name):
    (row,) = read(tmp_path, f"name\tdtype\n{name}\tq8\n")
    assert row.refusal


@pytest.mark.parametrize("name", [*TARGETS, "a <1B>", "a b"])
def test_a_name_that_stored_sheets_may_have(tmp_path, name):
    (row,) = read(tmp_path, f"name\tdtype\n{name}\t\n")
    assert (row.name, row.refusal) == (name, None)


@pytest.mark.parametrize("typed", ["b tuned q8", "b    tuned\t\t", "b,tuned,q8"])
@pytest.mark.parametrize("header", ["name\tsource\tdtype", "notes\tname\tsource"])
def test_a_row_typed_without_tabs_is_refused_with_its_line(tmp_path, monkeypatch, header, typed):
    monkeypatch.chdir(tmp_path)
    write_sheet(tmp_path, "Our models", header, "a\tb\tq8", typed)
    good, bad = Models({}).rows
    assert good.refusal is None and "line 4: " in bad.refusal and "Put tabs" in bad.refusal


def test_a_row_left_out_by_its_note_is_named(tmp_path, capsys):
    assert read(tmp_path, "notes\tname\n# too slow\ta\n") == []
    assert "line 2 is left out" in capsys.readouterr().err


def test_rows_over_the_runs_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sheet(tmp_path, "name\tsource\timatrix", "a\tmine\tm.dat", "Total", "llama <old>\tmine")
    models = Models({"calibration": "notes.txt"})
    assert [model.uses_example for model in (models.main, *models.rows)] == [
        True,
        False,
        True,
        False,
    ]
    own, total, refused = models.rows
    assert (own.settings.imatrix, own.settings.calibration) == (str(tmp_path / "m.dat"), None)
    assert total.settings.calibration == str(tmp_path / "notes.txt")
    assert "<" not in refused.folder and "line 4" in models.at("output/llama <old>/").refusal
    assert not any(model.uses_example for model in Models({"source": "mine"}).rows)


def test_rows_share_parts_and_the_summary_lists_them(tmp_path):
    edit_tensor(copy_of(NATIVE, tmp_path / "tuned") / "model.safetensors")
    write_sheet(tmp_path, "name\tsource\tverify", f"base\t{NATIVE}\t", "=tuned é\ttuned\tno")
    run = snakemake(tmp_path, "sheet", dtype="q8")
    count = len(list(tmp_path.glob(".weightmill/parts/*.json")))
    assert f"of {count - 1} parts reused" in run.text  # The cache holds one part more than a row.

    base, tuned = summary(tmp_path).values()
    output = tmp_path / "output" / "base" / "model.pap"
    assert base["sha256"] == assert_published(output) == native_sha256("q8")
    assert (base["bytes"], base["verification"]) == (str(output.stat().st_size), "passed")
    assert tuned["sha256"] == assert_published(tmp_path / "output" / "=tuned é" / "model.pap")
    assert (tuned["name"], tuned["verification"]) == ("'=tuned é", "not run")
    assert "Nothing to be done" in snakemake(tmp_path, "sheet", dtype="q8").text

    write_sheet(tmp_path, "name\tsource", f"base\t{NATIVE}")
    assert set(snakemake(tmp_path, "output/summary.tsv", dtype="q8").jobs) == {"summarize"}
    assert list(summary(tmp_path)) == [("base", "model.pap")]

    snakemake(tmp_path, "sheet", dtype="f32")
    (base,) = summary(tmp_path).values()
    assert (base["sha256"], base["verification"]) == (native_sha256("f32"), "passed")


def test_bad_rows_do_not_stop_the_others(tmp_path):
    write_sheet(
        tmp_path,
        "name\tsource\tdtype\ttargets",
        "missing\t./nowhere\t\t",
        f"mistyped\t{NATIVE}\tq9\t",
        f"bf16.steps\t{NATIVE}\t\t",
        f"good\t{LLAMA}\tq8\tmodel.pap, model.gguf",
    )
    run = snakemake(tmp_path, "sheet", "--keep-going", check=False, verify="false")
    assert run.returncode != 0 and run.text.count("\nerror: ") == 3
    rows = summary(tmp_path)
    assert "nowhere" in rows["missing", "model.pap"]["error"]
    assert "line 3: dtype=q9 is not valid" in rows["mistyped", "model.pap"]["error"]
    assert "is the name of a file" in rows["bf16.steps", "model.pap"]["error"]
    for target in ("model.pap", "model.gguf"):
        output = tmp_path / "output" / "good" / target
        assert rows["good", target]["sha256"] == assert_published(output)
        assert json.loads(output.with_name(f"{target}.provenance.json").read_bytes())["settings"]
    assert not (tmp_path / "output" / "bf16.steps").exists()


def test_a_missing_sheet_or_row_is_named(tmp_path):
    assert "There is no sheet of models" in snakemake(tmp_path, "sheet", check=False).text
    write_sheet(tmp_path, "name", "first")
    run = snakemake(tmp_path, "output/frist/model.pap", check=False)
    assert "has no row named frist. It has: first." in run.text


def test_a_row_and_a_target_of_one_name_never_overwrite_each_other(tmp_path):
    write_sheet(tmp_path, "name", "bf16", "model.pap")
    snakemake(tmp_path, "output/bf16/model.pap", "output/model.pap")
    for target in ("output/bf16", "output/model.pap/model.pap"):
        run = snakemake(tmp_path, target, check=False)
        assert run.returncode and "Traceback" not in run.text
    assert "Rename the row" in run.text
    assert_published(tmp_path / "output" / "bf16" / "model.pap")
    assert_published(tmp_path / "output" / "model.pap")
