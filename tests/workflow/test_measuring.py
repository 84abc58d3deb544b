"""Steps that measure, through a format that exists only here."""

import json
from dataclasses import dataclass, replace

import pytest
from projects import LLAMA, assert_published, copy_of, damage, edit_tensor
from support import build, plan, start

from weightmill.errors import WeightmillError
from weightmill.layout import Batch, Folder, whole_file
from weightmill.measuring import Documents, Measurement, Needs, measured
from weightmill.store.spelling import revive, spell
from weightmill.targets import TARGETS
from weightmill.tensors.recipes.recipe import Raw
from weightmill.tensors.recipes.tensor import Tensor

RUNS = []  # the labels of the steps that ran, and the names of the tensors that they read
FAULTS = []


@dataclass(frozen=True, eq=False)
class Sums(Measurement):
    rule = "calibrate"
    tensors: tuple[Tensor, ...]
    programs: tuple[str, ...] = ()

    @property
    def needs(self):
        return Needs(programs=self.programs)

    def run(self, job):
        for number, tensor in enumerate(self.tensors):
            if not (path := job.folder / str(number)).exists():
                if number and FAULTS:
                    raise FAULTS.pop()
                RUNS.append(tensor.name)
                path.write_text(str(float(tensor.load().astype("f8").sum())))


@dataclass(frozen=True, eq=False)
class Size(Measurement):
    rule = "measure_quality"
    model: Batch

    def run(self, job):
        RUNS.append(self.label)
        [name] = self.model.files
        (job.folder / "size").write_text(str((job.path(self.model) / name).stat().st_size))


@dataclass(frozen=True, eq=False)
class Card(Documents):
    sizes: dict[str, Size]

    def write(self, job):
        if job.settings.max_kl:
            raise WeightmillError("over the limit")
        sizes = {name: int((job.path(it) / "size").read_text()) for name, it in self.sizes.items()}
        return {"card.json": json.dumps(sizes).encode()}

    def closing(self, job):
        return [f"upload {job.output}"]


def describe(sources, settings):
    matrices = [t for name, t in sources.source.tensors.items() if name.endswith("up_proj.weight")]
    [sums] = measured(Sums("sums", tuple(matrices), tuple(filter(None, [settings.system]))))
    model = Batch("model", {"model": [whole_file(sums / "0"), Raw(matrices[0])]})
    unpublished = Batch("other", {"other": [b"12", Raw(matrices[0])]})
    sizes = {"model": Size("model", model), "other": Size("other", unpublished)}
    return Folder([model], {}, documents=Card(sizes), provenance="provenance.json")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "release", replace(TARGETS["release"], module=__name__))
    RUNS.clear()
    return copy_of(LLAMA, tmp_path / "source")


def test_a_layout_reads_what_was_measured_and_the_documents_come_last(tmp_path, source, capsys):
    output = build(tmp_path, "release", source=source)
    assert assert_published(output) and capsys.readouterr().err.endswith("upload output/release\n")
    sizes = json.loads((output / "card.json").read_text())
    assert sizes["model"] == (output / "model").stat().st_size and not (output / "other").exists()
    inside = json.loads((output / "provenance.json").read_text())
    outside = json.loads((tmp_path / "output/release.provenance.json").read_text())
    assert outside == inside | {"sha256": outside["sha256"], "size": outside["size"]}
    assert sorted(inside["inputs"]["source"]["tensors"]) == sorted(RUNS[:-2])

    RUNS.clear()
    before = assert_published(output)
    with pytest.raises(WeightmillError, match="over the limit"):
        build(tmp_path, "release", source=source, max_kl=1)
    assert assert_published(output) == before and not RUNS
    edit_tensor(source / "model.safetensors")  # which no step reads
    build(tmp_path, "release", source=source)
    assert not RUNS
    build(tmp_path, "release", source=source, force=True)
    assert RUNS.count("model") == 1 and len(RUNS) > 2


def test_a_measurement_resumes_and_a_damaged_one_is_made_again(tmp_path, source):
    FAULTS.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, "release", source=source)
    expected = assert_published(build(tmp_path, "release", source=source))
    assert len(RUNS) == len(set(RUNS))
    RUNS.clear()
    damage(next(tmp_path.glob(".weightmill/parts/*/0")))
    assert assert_published(build(tmp_path, "release", source=source)) == expected and RUNS


def test_a_missing_program_is_refused_by_the_plan(tmp_path, source):
    with pytest.raises(WeightmillError, match="takes llama-nothing, which is not on PATH"):
        plan(start(tmp_path, "release", source=source, system="llama-nothing"))
    assert not RUNS


def test_plain_values_come_back_from_their_spelling():
    values = (float("inf"), 1 << 70, b"\xff", "\udcff", [1, (2, None)], {1: {"a"}}, ((), True))
    spelled = spell(Needs(programs=values))
    assert revive(spelled.text, [], []).programs == values
    assert spell(Needs(memory=1)).text != spell(Needs(memory=1.0)).text
    with pytest.raises(TypeError, match="cannot hold a function"):
        spell(Needs(programs=(describe,)))
