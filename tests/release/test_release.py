"""The release as a whole: its figures, its documents, and what a change rebuilds."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from calibrating import calibrated
from gguf_files import fields_of, tensors_of, write_gguf
from huggingface_hub import ModelCard
from models import END, TEXT, TOKENS, reference_logits, tiny_model
from support import build, finish, plan, require, settings_for, start, weightmill
from transformers import AutoTokenizer

from weightmill.cli.main import main
from weightmill.errors import WeightmillError
from weightmill.formats.detect import detect
from weightmill.formats.inputs import Sources
from weightmill.release.card import comparison
from weightmill.release.facts import Model
from weightmill.release.quality import BUILT_IN, Trial, measure, write_reference
from weightmill.release.sizes import working_bytes
from weightmill.release.table import Row, suggested
from weightmill.release.write import describe
from weightmill.runtime import llama_cpp
from weightmill.verification import release as release_checks
from weightmill.verification.checks import run
from weightmill.verification.source import Rederived
from weightmill.verification.verify import verify

CARD = "---\nlicense: other\nbase_model: clients/bigbank\nlanguage: [no]\n---\n"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    source = tiny_model("llama", folder / "source", spread=0.08, **sizes)
    (source / "README.md").write_text(CARD)
    (source / "LICENSE").write_text("Be kind.")
    (source / "chat_template.jinja").write_text(TEMPLATE)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    (folder / "held-out.txt").write_text((TEXT + "\n") * 4)
    given = {"source": source, "model_name": "Acme-1B", "quants": "q8_0,q4_k_m"}
    return given | {"evaluation": folder / "held-out.txt"}


@pytest.fixture(scope="module")
def release(settings, tmp_path_factory):
    require("llama-perplexity")
    return build(tmp_path_factory.mktemp("built"), "release", **settings)


def rows_of(release):
    with open(release / "quality.tsv", newline="") as file:
        return {row["dtype"]: row for row in csv.DictReader(file, delimiter="\t")}


def lines_of(release):
    return (release / "Modelfile").read_text().splitlines()


def verdicts(release, **settings):
    """Those of the checks that are the release's own."""
    resolved = settings_for(release.parent.parent, **settings)
    checks = release_checks.plan(release, Rederived(resolved), resolved)
    return {name: run(name, checks[name]) for name in ("files", "ollama") if name in checks}


def without_llama_cpp(monkeypatch):
    folders = os.environ["PATH"].split(os.pathsep)
    kept = (folder for folder in folders if not shutil.which("llama-perplexity", path=folder))
    monkeypatch.setenv("PATH", os.pathsep.join(kept))


def test_the_folder_can_be_uploaded_as_it_stands(release, settings):
    assert sorted(os.listdir(release)) == [
        *("Acme-1B-Q4_K_M.gguf", "Acme-1B-Q8_0.gguf", "LICENSE", "Modelfile", "README.md"),
        *("SHA256SUMS", "provenance.json", "quality.svg", "quality.tsv"),
    ]
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=release, check=True)
    for file in release.iterdir():
        assert not file.is_symlink()
        assert str(settings["source"].parent.parent).encode() not in file.read_bytes()
        assert b"bigbank" not in file.read_bytes()
    card = ModelCard.load(release / "README.md")
    assert (card.data.license, card.data.base_model) == ("other", None)
    assert card.data.language == ["no"]
    assert all((release / name).exists() for name in re.findall(r"\]\(\./(.*?)\)", card.text))
    assert "collapsed" not in card.text
    texts = ElementTree.parse(release / "quality.svg").iterfind(".//{*}text")
    assert {"Q8_0", "Q4_K_M"} < {text.text for text in texts}


def test_the_figures_are_those_of_the_logits(release, settings):
    rows, exact = rows_of(release), write_gguf(settings["source"])
    assert list(rows["q8_0"])[:7] == [
        *("file", "dtype", "bytes", "bits_per_weight"),
        *("kl_divergence", "top1_agreement", "perplexity"),
    ]

    def log_probabilities(path):
        logits = llama_cpp.evaluate(path, TEXT[:180] + "\\n\n")[1].astype(np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    reference = log_probabilities(exact)
    for row in rows.values():
        path = release / row["file"]
        assert int(row["bytes"]) == path.stat().st_size
        tensors = tensors_of(path).values()
        bits = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
        assert float(row["bits_per_weight"]) == pytest.approx(bits, abs=1e-3)
        # On other tokens of the same text, so the two agree only roughly.
        divergence = (np.exp(reference) * (reference - log_probabilities(path))).sum(axis=1).mean()
        assert 0.4 < float(row["kl_divergence"]) / divergence < 2.5
        assert 0 < float(row["kl_divergence_se"]) < float(row["kl_divergence"])
    assert float(rows["q4_k_m"]["top1_agreement"]) < float(rows["q8_0"]["top1_agreement"]) <= 1


def test_the_figures_are_those_that_llama_perplexity_prints(release, settings, tmp_path):
    def printed(model, *flags):
        options = ["-bf", settings["evaluation"], "--kl-divergence-base", tmp_path / "logits"]
        options += ["-c", "256", "-b", "256", "-t", "1", "--no-escape", *flags]
        line = ["llama-perplexity", "-m", model, *options]
        return subprocess.run(line, check=True, capture_output=True).stdout.decode()

    printed(write_gguf(settings["source"]))
    row = rows_of(release)["q4_k_m"]
    # The program may exit before it has printed.
    texts = (printed(release / row["file"], "--kl-divergence") for _ in range(200))
    text = next(text for text in texts if re.search("Same top p:.*%", text))
    starts = {"kl_divergence": "Mean +KLD", "perplexity": r"Mean PPL\(Q\) +"}
    for name, start_of_line in (starts | {"top1_agreement": "Same top p"}).items():
        theirs = re.search(rf"{start_of_line}: *(\S+) ± *(\S+)", text).groups()
        scale = 100 if name == "top1_agreement" else 1
        ours = [scale * float(row[name + ending]) for ending in ("", "_se")]
        assert ours == pytest.approx(list(map(float, theirs)), rel=5e-3), name


def test_inspecting_the_folder_names_its_files(release):
    with pytest.raises(WeightmillError, match=r"Name one of its files: Acme-1B-Q4_K_M\.gguf"):
        detect(release)


def test_the_modelfile_has_the_stops_and_the_sampling(release):
    lines = lines_of(release)
    assert lines[0] == "FROM ./Acme-1B-Q4_K_M.gguf"
    assert [line.removeprefix("PARAMETER ") for line in lines if line.startswith("PARAMETER")] == [
        *(f'stop "{END}"', "temperature 0.6", "top_k 20", "repeat_penalty 1.05")
    ]


def test_the_card_estimates_the_memory_that_llama_cpp_takes(release):
    line = [
        "llama-completion",
        "-m",
        release / "Acme-1B-Q8_0.gguf",
        "-p",
        "a",
        "-n",
        "1",
        "-t",
        "1",
    ]
    log = subprocess.run([*line, "-no-cnv", "-v"], check=True, capture_output=True).stderr.decode()
    cache = float(re.search(r"KV buffer size = +([\d.]+) MiB", log[log.rindex("KV buffer") :])[1])
    fields = fields_of(release / "Acme-1B-Q8_0.gguf")
    ours = working_bytes("llama", fields, max(256, fields["llama.context_length"]))
    assert (ours - 4 * 512 * TOKENS) / 2**20 == pytest.approx(cache, abs=0.01)
    picks = (release / "README.md").read_text().partition("## Which file to pick")[2]
    assert re.findall(r"\| \[Acme-1B-(\w+)", picks) == ["Q8_0", "Q4_K_M"]


def test_a_change_redoes_only_what_it_touches(settings, tmp_path):
    def rebuilt(**changes):
        job = start(tmp_path, "release", **settings | changes)
        finish(job, steps := plan(job))
        return Counter(step["rule"] for step in steps), steps

    require("llama-perplexity")
    first = rebuilt()[0]
    file = tmp_path / "output" / "release" / "Acme-1B-Q8_0.gguf"
    before = file.stat()
    rules, steps = rebuilt(quants="q8_0,q4_k_m,q2_k")
    assert 0 < rules["serialize_weights"] <= first["serialize_weights"] / 2
    assert rules["measure_reference"] == 0
    assert [step["label"] for step in steps if step["rule"] == "measure_quality"] == ["Q2_K"]
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert set(rebuilt(model_name="Other", max_kl=9, system="Hi")[0]) == {"assemble_files"}
    assert [path.name for path in file.parent.glob("*Q8_0*")] == ["Other-Q8_0.gguf"]


def test_split_files_a_matrix_and_a_collapsed_type(settings, tmp_path, capsys):
    require("llama-imatrix")
    given = settings | {"quants": "tq2_0,f32", "max_file_size": 1_000_000}
    given["calibration"] = shutil.copy(settings["evaluation"], tmp_path / "notes.txt")
    release = build(tmp_path, "release", **given)
    assert "The evaluation text is the calibration text" in capsys.readouterr().err
    card = (release / "README.md").read_text()
    assert "flatters" in card
    pieces, rows = sorted(release.glob("*-F32-*")), rows_of(release)
    assert len(pieces) > 2
    assert int(rows["f32"]["bytes"]) == sum(piece.stat().st_size for piece in pieces)
    assert float(rows["f32"]["kl_divergence"]) < 1e-4 < float(rows["tq2_0"]["kl_divergence"])
    assert re.findall(r"quality of (\w+) has collapsed", card) == ["TQ2_0"]
    assert "TQ2" not in card.partition("## Which file to pick")[2].partition("##")[0]
    assert lines_of(release)[1] == "FROM ./Acme-1B-F32.gguf"
    assert f"llama-gguf-split --merge {pieces[0].name} Acme-1B-F32.gguf" in card
    require("ollama")
    assert {check.status for check in verdicts(release, **given).values()} == {"passed"}


def test_max_kl_keeps_a_release_from_being_published(release, settings):
    folder, before = release.parent.parent, (release / "SHA256SUMS").read_bytes()
    exact, rough = (float(row["kl_divergence"]) for row in rows_of(release).values())
    with pytest.raises(WeightmillError, match=r"over max_kl=[^:]*: Q4_K_M has [\d.]+\. "):
        build(folder, "release", **settings | {"max_kl": (exact + rough) / 2})
    assert (release / "SHA256SUMS").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_kl": 1, "evaluation": "none"}, "max_kl needs the quality figures"),
        ({"card": "absent.md"}, "is not a file"),
        ({"evaluation": "absent.txt"}, "is not a file"),
        ({"device": "xpu:99"}, "has no device"),
    ],
)
def test_a_bad_setting_is_refused_by_the_plan(settings, tmp_path, changes, message):
    require("llama-perplexity")
    resolved = settings_for(tmp_path, **settings | changes)
    with pytest.raises(WeightmillError, match=message):
        describe(Sources(resolved), resolved)


def test_a_download_is_verified_and_reproduced(settings, tmp_path):
    require("ollama")
    (tmp_path / "card.md").write_text("---\nlicense: mit\nbase_model: acme/Base\n---\n# Mine\n")
    (tmp_path / "own.jinja").write_text("Acme. " + TEMPLATE)
    given = {"card": "card.md", "chat_template": "own.jinja", "system": "Be brief."}
    given = settings | given | {"quants": "q8", "evaluation": "none", "tensor_types": "attn_v=f16"}
    config = [f"{name}={value}" for name, value in given.items()]
    said = weightmill(tmp_path, "build", "output/release", "--config", *config).text
    assert "warning" not in said
    assert said.split("To publish it: ")[1].startswith("hf upload Acme-1B-GGUF output/release .")
    download = shutil.copytree(tmp_path / "output" / "release", tmp_path / "download")
    assert fields_of(download / "Acme-1B-CUSTOM-Q8_0.gguf")["general.license"] == "mit"
    assert "Quality was not measured" in (download / "README.md").read_text()
    source = ("--source", settings["source"])
    assert "Same bytes" in weightmill(download, "reproduce", "provenance.json", *source).text
    assert main(["verify", str(download), *map(str, source)]) == 0


def test_chats_are_measured_with_their_control_tokens(settings, tmp_path):
    require("llama-perplexity")
    chats = [[{"role": "user", "content": word}] for word in TEXT.split()[:40]]
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": c}) + "\n" for c in chats)
    )
    given = settings | {"evaluation": "chats.jsonl", "quants": "f32"}
    release = build(tmp_path, "release", **given)
    tokenizer = AutoTokenizer.from_pretrained(settings["source"])
    text = "".join(tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False))
    ids = tokenizer(text)["input_ids"]
    size = int(re.search(r"in chunks of (\d+)", (release / "README.md").read_text())[1])
    losses = []
    for chunk in np.reshape(ids[: len(ids) // size * size], (-1, size)):
        logits = reference_logits(settings["source"], chunk).astype(np.float64)
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        losses += [-logs[n - 1, chunk[n]] for n in range(size // 2 + 1, size)]
    perplexity = float(rows_of(release)["f32"]["perplexity"])
    assert perplexity == pytest.approx(np.exp(np.mean(losses)), rel=0.02)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda text: re.sub('(?s)TEMPLATE """.*"""', "", text), "where the template writes"),
        (lambda text: text + "FROM elsewhere\n", "not in the folder"),
    ],
)
def test_verification_finds_a_wrong_modelfile(release, settings, tmp_path, edit, reason):
    require("ollama")
    copy = shutil.copytree(release, tmp_path / "copy")
    (copy / "Modelfile").write_text(edit((release / "Modelfile").read_text()))
    assert reason in verdicts(copy, **settings)["ollama"].reason


def test_a_template_that_ollama_cannot_follow_gives_no_modelfile(settings, tmp_path, capsys):
    (tmp_path / "short.jinja").write_text(TEMPLATE.replace("m.content", "m.content[:500]"))
    given = settings | {"chat_template": "short.jinja", "evaluation": "none", "quants": "q8"}
    release = build(tmp_path, "release", **given)
    assert "no Modelfile" in capsys.readouterr().err
    assert "There is no `Modelfile`" in (release / "README.md").read_text()
    assert [(name, c.status) for name, c in verdicts(release, **given).items()] == [
        ("files", "passed")
    ]


def test_without_llama_cpp_hostile_text_stays_text(settings, tmp_path, monkeypatch, capsys):
    without_llama_cpp(monkeypatch)
    source = shutil.copytree(settings["source"], tmp_path / "source")
    licence = "a\n---\n<script>|[x](y)"
    (source / "README.md").write_text(f"---\nlicense: {json.dumps(licence)}\n---\n")
    name = "<b>$(id) ``` | it's [x](y): #1"
    release = build(tmp_path, "release", **settings | {"source": source, "model_name": name})
    assert "quality is not measured" in capsys.readouterr().err
    _, matter, body = re.split("(?m)^---\n", (release / "README.md").read_text())
    assert yaml.safe_load(matter)["license"] == " ".join(licence.split())
    assert "Quality was not measured" in body
    assert not (release / "quality.svg").exists()
    assert {row["kl_divergence"] for row in rows_of(release).values()} == {""}
    fenced = re.compile(r"(?ms)^(`{3,})sh\n(.*?)\n\1$")
    assert not re.search(r"<(b|script)>|(?<!\\)\[x\]", fenced.sub("", body))
    commands = [shlex.split(block) for _, block in fenced.findall(body)]
    assert (release / commands[0][2]).exists()
    assert f"model_name={name}" in commands[-1]
    assert (release / lines_of(release)[0].removeprefix("FROM ")).exists()


def test_a_gguf_source_gives_its_own_card(release, tmp_path, monkeypatch):
    without_llama_cpp(monkeypatch)
    again = build(tmp_path, "release", source=release / "Acme-1B-Q8_0.gguf", quants="q5_0")
    assert ModelCard.load(again / "README.md").data.license == "other"
    assert fields_of(again / "model-Q5_0.gguf")["general.name"] == "Acme-1B"


@pytest.mark.parametrize(
    ("data", "message"),
    [(b" \n", "is empty"), (b"caf\xe9", "evaluation text .*not UTF-8"), (b"Hi.", "too short")],
)
def test_a_text_that_cannot_measure_is_refused(settings, tmp_path, data, message):
    require("llama-perplexity")
    (text := tmp_path / "text").write_bytes(data)
    with pytest.raises(WeightmillError, match=message):
        build(tmp_path, "release", **settings | {"evaluation": text})


def test_a_failure_of_llama_cpp_is_shown(release, tmp_path):
    trial, model = Trial("generate", TEXT * 4, (), 256, "cpu"), release / "Acme-1B-Q8_0.gguf"
    write_reference(model, trial, tmp_path / "reference", 1)
    assert measure(model, tmp_path / "reference", trial, 1)["kl_divergence"] == 0
    (broken := tmp_path / "broken.gguf").write_bytes(model.read_bytes()[:-999])
    with pytest.raises(WeightmillError, match=r"llama-perplexity could not run broken\.gguf"):
        measure(broken, tmp_path / "reference", trial, 1)


def test_an_embedding_model_gets_cosines(settings, tmp_path):
    require("llama-perplexity")
    source = tiny_model("qwen3", tmp_path / "source")
    release = build(tmp_path, "release", **settings | {"source": source, "task": "embed"})
    rows = rows_of(release)
    assert 0.5 < float(rows["q4_k_m"]["cosine"]) < float(rows["q8_0"]["cosine"]) < 1
    assert rows["q8_0"]["kl_divergence"] == ""
    assert "--embedding" in (release / "README.md").read_text()


def test_the_built_in_text_is_the_default(settings, tmp_path):
    require("llama-perplexity")
    resolved = settings_for(tmp_path, source=settings["source"], quants="q8")
    quality = describe(Sources(resolved), resolved).documents.qualities["Q8_0"]
    assert quality.reference.trial.text == BUILT_IN.read_text("utf-8")


def test_verification_covers_every_file(release, settings, tmp_path):
    def statuses(folder):
        resolved = settings_for(tmp_path, **settings)
        checks = verify("release", folder, Sources(resolved), resolved)["checks"]
        return {check["name"]: check["status"] for check in checks}

    require("ollama")
    honest = statuses(release)
    assert set(honest.values()) == {"passed"}
    assert {"checksums", "files", "ollama", "Q8_0 logits", "Q4_K_M tensors"} < set(honest)
    copy = shutil.copytree(release, tmp_path / "copy")
    (copy / "Acme-1B-Q4_K_M.gguf").unlink()
    with open(path := copy / "Acme-1B-Q8_0.gguf", "r+b") as file:
        file.seek(tensors_of(path)["blk.0.ffn_up.weight"].data_offset)
        file.write(bytes(34 * 64))
    failed = {name for name, status in statuses(copy).items() if status == "failed"}
    assert failed >= {"checksums", "files", "Q8_0 tensors"}


def test_a_fitted_file_is_compared_with_the_named_type_of_its_size(settings, tmp_path):
    require("llama-perplexity")
    statistics = calibrated(tmp_path, settings["source"]).folder
    given = settings | {"quants": "fit-q4_k_m,fit-3.5bpw", "calibration": statistics}
    release = build(tmp_path, "release", **given)
    names = sorted(path.name for path in release.glob("*.gguf"))
    assert names == ["Acme-1B-FIT-3.5BPW.gguf", "Acme-1B-FIT-Q4_K_M.gguf"]
    card = (release / "README.md").read_text()
    peers = dict(re.findall(r"(FIT-\S+) (?:is nearer|did not come).*? than (\w+), the named", card))
    assert peers["FIT-Q4_K_M"] == "Q4_K_M"
    assert peers["FIT-3.5BPW"].startswith(("Q3_K", "IQ3", "Q2_K"))
    texts = {
        text.text for text in ElementTree.parse(release / "quality.svg").iterfind(".//{*}text")
    }
    assert {"FIT-Q4_K_M", "Q4_K_M (not included)"} < texts
    assert verdicts(release, **given)["files"].status == "passed"


@pytest.mark.parametrize(
    ("divergence", "said", "chosen"),
    [(0.05, "is nearer", "FIT-Q4_K_M"), (0.2, "did not come out better", "Q4_K_M")],
)
def test_a_fitted_file_that_is_no_better_is_not_suggested(divergence, said, chosen):
    def row(label, value, peer=None):
        figures = {"kl_divergence": value, "kl_divergence_se": 0}
        return Row(Model(label, (label,), 1000, 4.5, peer), figures)

    rows = [row("FIT-Q4_K_M", divergence, "Q4_K_M"), row("Q4_K_M", 0.1)]
    assert said in comparison(*rows)
    assert suggested(rows).model.label == chosen
