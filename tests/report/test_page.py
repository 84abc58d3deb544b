import base64
import json
from html.parser import HTMLParser

import matplotlib.image
import pytest
from planting import edited, judge, verified
from support import VECTORS, build, sha256

from weightmill.errors import WeightmillError
from weightmill.report.page import label, write

LLAMA = VECTORS / "llama-gqa/source"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data + " "


def page_of(folder, target, document, name=None):
    artifact, stored = folder / "output" / target, folder / "verify.json"
    stored.write_text(json.dumps(document))
    provenance = artifact.with_name(f"{target}.provenance.json")
    write(name or target, artifact, provenance, document and stored, folder / "report")
    return Page(folder / "report/summary.html")


def test_a_verified_file(tmp_path):
    document = verified(tmp_path, "model.pap", source=LLAMA, dtype="q8")
    page, artifact = page_of(tmp_path, "model.pap", document), tmp_path / "output/model.pap"
    for text in (sha256(artifact), f"{artifact.stat().st_size:,} bytes", "dtype q8", "japanese"):
        assert text in page.text
    assert "every check ran and passed" in page.text
    assert "Limits Typical error ≤ 0.0002; KL divergence ≤ 0.0001; " in page.text
    assert "Typical error" in page.text.partition("Unquantised ")[2][:200]
    assert f"transformers {document['libraries']['transformers']}" in page.text
    plot = tmp_path / "report/error_by_layer.png"
    assert page.links == ["data:image/png;base64," + base64.b64encode(plot.read_bytes()).decode()]
    assert matplotlib.image.imread(plot).std() > 0.01


def test_a_folder_with_a_check_not_run(tmp_path):
    document = verified(tmp_path, "bf16", source=VECTORS / "fp8-mtp/source")
    page = page_of(tmp_path, "bf16", document)
    assert "Not run: logits." in page.text
    assert sha256(tmp_path / "output/bf16/config.json") in page.text
    assert not (tmp_path / "report/error_by_layer.png").exists()  # nothing was rounded


def test_no_verification_or_that_of_another_build(tmp_path):
    earlier = verified(tmp_path, "model.pap", source=LLAMA, dtype="q8")
    build(tmp_path, "model.pap", source=LLAMA, dtype="f32")
    for document in (None, earlier):
        assert "Not verified" in page_of(tmp_path, "model.pap", document).text
    with pytest.raises(WeightmillError, match="version"):
        page_of(tmp_path, "model.pap", earlier | {"version": 3})


def test_users_text_stays_text(tmp_path):
    name = "<script>$\\frac$.layers.0.w"

    def add(value):
        return lambda tensors: tensors.update({name: tensors["model.norm.weight"] * value})

    build(tmp_path, "bf16", source=edited(LLAMA, tmp_path / "a", add(1)))
    document = judge(tmp_path, "bf16", source=edited(LLAMA, tmp_path / "b", add(2)))
    page = page_of(tmp_path, "bf16", document, name="<iframe src=x>")
    assert not page.tags & {"script", "iframe"}
    assert f"failed verification.\n  tensors: {name}" in page.text
    assert "<iframe src=x>" in page.text


def test_every_text_of_the_provenance_and_the_verdict_stays_text(tmp_path):
    markup = "</script><!--<img src=x>"

    def marked(value, key=""):
        if isinstance(value, dict):
            return {inner: marked(item, inner) for inner, item in value.items()}
        if isinstance(value, list):
            return list(map(marked, value))
        return value + markup if isinstance(value, str) and key in texts else value

    texts = ("kind", "repo", "commit", "dtype", "weightmill", "reason", "encoding", "stack", "")
    document = verified(tmp_path, "model.pap", source=LLAMA, dtype="q8")
    provenance = tmp_path / "output/model.pap.provenance.json"
    provenance.write_text(json.dumps(marked(json.loads(provenance.read_text()))))
    page = page_of(tmp_path, "model.pap", marked(document), name=markup)
    assert "x" not in page.links
    assert page.text.count(markup) > 5
    assert not set(label(markup + "{x}")) & set("<>{}")
