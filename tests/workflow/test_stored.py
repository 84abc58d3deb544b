"""What weightmill 0.1.0 left beside an output still opens, and still gives that output."""

import json
import shutil
from pathlib import Path

from gguf_files import fields_of
from mock_hub import serving
from projects import LLAMA, NATIVE
from support import build, weightmill

from weightmill.report.page import write
from weightmill.workflow.summary import table

STORED = Path(__file__).parent / "stored"


def test_a_verdict_of_version_1_is_reported_and_summarised(tmp_path):
    output = build(tmp_path, "model.pap", source=NATIVE, dtype="q8")
    provenance, verdict = (
        shutil.copy(STORED / f"version-1.{kind}.json", Path(f"{output}.{kind}.json"))
        for kind in ("provenance", "verify")
    )
    write("model.pap", output, provenance, verdict, tmp_path / "report")
    assert "every check ran and passed" in (tmp_path / "report/summary.html").read_text()
    assert table([("ours", str(output))], {}, {}).endswith(b"\tpassed\t\n")


def test_a_hub_models_gguf_from_before_it_had_a_name_reproduces(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish("acme/tiny", LLAMA)
        output = build(tmp_path, "model.gguf", source="acme/tiny", model_name="none")
        assert "general.name" not in fields_of(output)
        path = Path(f"{output}.provenance.json")
        recorded = json.loads(path.read_bytes())
        old = ("dtype", "context_length", "gguf_pre_tokenizer")
        recorded["settings"] = {name: recorded["settings"][name] for name in old}
        path.write_text(json.dumps(recorded))
        assert "Same bytes" in weightmill(tmp_path, "reproduce", path).text
