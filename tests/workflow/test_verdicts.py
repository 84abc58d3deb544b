"""Verification and the report, as rules."""

import json

from projects import NATIVE, PAP, assert_published, copy_of_workflow, damage, native_sha256
from support import snakemake

VERDICT = f"{PAP}.verify.json"


def test_a_verdict_is_cached_and_follows_its_output(tmp_path):
    def verify(**settings):
        run = snakemake(tmp_path, VERDICT, source=NATIVE, **settings)
        return run, json.loads((tmp_path / VERDICT).read_bytes())

    run, verdict = verify()
    assert verdict["passed"] and verdict["complete"] and verdict["sha256"] == native_sha256("f16")
    assert f"{VERDICT}: passed: " in run.text
    assert "Nothing to be done" in verify()[0].text

    snakemake(tmp_path, PAP, source=NATIVE, dtype="q8")
    assert not (tmp_path / VERDICT).exists()
    (cached,) = (tmp_path / ".weightmill" / "verdicts").iterdir()
    inode = cached.stat().st_ino
    assert verify()[1] == verdict and cached.stat().st_ino == inode

    damage(tmp_path / VERDICT)
    assert verify()[1] == verdict
    run, partial = verify(verify_memory="1MB")
    assert partial["passed"] and not partial["complete"] and "not run: " in run.text

    snakemake(tmp_path, "--report", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "serialize_weights" in page or "link_output" in page
    assert "summary.html" in page and "error_by_layer.png" in page


def test_a_failed_check_fails_the_build_and_leaves_its_evidence(tmp_path):
    workflow = copy_of_workflow(tmp_path / "workflow")
    recipe = workflow / "src" / "weightmill" / "tensors" / "recipes" / "floats.py"
    recipe.write_text(recipe.read_text().replace("cast(chunk,", "cast(-chunk,"))
    run = snakemake(tmp_path, VERDICT, check=False, workflow=workflow, source=NATIVE)
    assert run.returncode != 0 and "model.pap failed verification" in run.text
    assert not (tmp_path / VERDICT).exists()
    evidence = json.loads((tmp_path / f"{PAP}.verify.failed.json").read_bytes())
    assert not evidence["passed"] and evidence["sha256"] == assert_published(tmp_path / PAP)

    snakemake(tmp_path, VERDICT, source=NATIVE)
    assert not (tmp_path / f"{PAP}.verify.failed.json").exists()
