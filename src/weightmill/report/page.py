"""summary.html: one target's size, checksums, settings and verification, in one offline page."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from weightmill.formats.provenance import read_provenance
from weightmill.progress import human_size
from weightmill.report.plot import error_by_layer
from weightmill.verification.document import read_document

PAGE, PLOT = "summary.html", "error_by_layer.png"
MOST_FILES = 40
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232a; background: #fff;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: .6rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .4rem }
div { overflow-x: auto; margin-bottom: .8rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem .9rem .25rem 0;
  border-bottom: 1px solid #e3e6ea }
th { font-weight: 500; color: #59636e }
th[scope=row] { width: 15rem }
td { overflow-wrap: anywhere; min-width: 4.5rem }
code { font: 13px ui-monospace, monospace }
img { max-width: 100% }
.note { color: #59636e; margin: 0 0 .5rem }
.verdict { padding: .6rem .9rem; border-left: 4px solid; white-space: pre-wrap }
.passed { color: #176030; background: #e9f7ed }
.failed { color: #a11a1a; background: #fdecec }
.partial { color: #7a5200; background: #fff6df }
"""
LABELS = {
    "top1_agreement": "Top-1 agreement",
    "clear_top1_agreement": "Top-1 agreement where clear",
    "kl_divergence": "KL divergence",
    "kl": "KL divergence",
    "same_ids": "Prompts with the same ids",
    "differing": "Tokens that differ",
}
NOTES = {
    "tensors": (
        "Each value is read back and held to its encoding's error bound. A relative error is the "
        "norm of the error over the norm of the source's values."
    ),
    "logits": (
        "The limits bind each prompt, and the unquantised model if the file is coarser than f16. "
        "Typical and peak errors are counted in standard deviations "
        "of the reference's logits, and KL divergence in nats."
    ),
}
LOOK_ALIKES = str.maketrans("<>{}", "\u2039\u203a()")
DIGEST = re.compile(r"\b[0-9a-f]{40,64}\b")
PERCENTAGES = ("agreement", "relative_error", "error_rate")
PROMPT_COLUMNS = (
    *("name", "positions", "top1_agreement", "kl_divergence", "typical_error", "peak_error"),
    *("reference_perplexity", "perplexity"),
)


def label(text: str) -> str:
    """A user's text as a category or a label of Snakemake's report.

    Snakemake pastes those into a script unescaped, and reads braces in them as wildcards.
    """
    return text.translate(LOOK_ALIKES)


def write(
    name: str, artifact: Path, provenance: Path, verification: Path | None, folder: Path
) -> None:
    """Write the page into `folder`, and the plot too if any layer has an error."""
    origin = read_provenance(provenance)
    verified = read_document(verification) if verification else None
    if verified and verified["sha256"] != origin["sha256"]:
        verified = None  # it speaks of an earlier build
    checks = verified["checks"] if verified else []
    layers = [row for check in checks for row in check["figures"].get("layers", ())]
    plot = error_by_layer(layers) if any(row["relative_error"] for row in layers) else None
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PLOT).unlink(missing_ok=True)
    if plot:
        (folder / PLOT).write_bytes(plot)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(name)}</title><style>{STYLE}</style><h1>{escape(name)}</h1>",
        _verdict(verified),
        *_origin(artifact, origin),
        *_checks(checks, plot),
        *_libraries(verified["libraries"] if verified else {}),
        "</html>\n",
    ]
    (folder / PAGE).write_text("\n".join(parts), "utf-8", errors="replace")


def _verdict(verified: Mapping[str, Any] | None) -> str:
    if verified is None:
        kind, text = "partial", "Not verified. Build the target's .verify.json to check it."
    elif not verified["passed"]:
        kind, text = "failed", verified["failure"]
    elif not verified["complete"]:
        skipped = [check["name"] for check in verified["checks"] if check["status"] == "not run"]
        kind, text = "partial", f"Incomplete: no check failed. Not run: {', '.join(skipped)}."
    else:
        kind, text = "passed", "Verified: every check ran and passed."
    for loss, meaning in verified["accepted"].items() if verified else ():
        text += f"\nAccepted ({loss}): {meaning}"
    return f'<p class="verdict {kind}">{escape(text)}</p>'


def _origin(artifact: Path, origin: Mapping[str, Any]) -> Iterator[str]:
    yield "<h2>Output</h2>"
    yield _facts(
        {
            "Size": f"{human_size(origin['size'])} ({origin['size']:,} bytes)",
            "SHA-256 of SHA256SUMS" if artifact.is_dir() else "SHA-256": origin["sha256"],
            "weightmill": origin["weightmill"],
            **origin.get("tools", {}),
            **{key: value for key, value in origin["settings"].items() if value not in (None, [])},
        }
    )
    yield "<h2>Inputs</h2>"
    yield _table(
        ("Role", "From", "Tensors", "BLAKE3 digest"),
        (
            (role, _whence(each), len(each["tensors"]), each["digest"])
            for role, each in origin["inputs"].items()
        ),
    )
    if artifact.is_dir():
        lines = (artifact / "SHA256SUMS").read_text("utf-8").splitlines()
        yield "<h2>Files</h2>"
        yield _table(
            ("File", "Size", "SHA-256"),
            (
                (line[66:], human_size((artifact / line[66:]).stat().st_size), line[:64])
                for line in lines[:MOST_FILES]
            ),
        )
        if len(lines) > MOST_FILES:
            yield f"<p>SHA256SUMS lists {len(lines) - MOST_FILES:,} more.</p>"


def _whence(origin: Mapping[str, Any]) -> str:
    return f"{origin['repo']} at {origin['commit']}" if origin["repo"] else str(origin["kind"])


def _checks(checks: Sequence[Mapping[str, Any]], plot: bytes | None) -> Iterator[str]:
    for check in checks:
        figures = check["figures"]
        yield f"<h2>{escape(_title(check['name']))}: {escape(check['status'])}</h2>"
        if check["reason"]:
            kind = "failed" if check["status"] == "failed" else "partial"
            yield f'<p class="verdict {kind}">{escape(check["reason"])}</p>'
        if figures and check["name"] in NOTES:
            yield f'<p class="note">{escape(NOTES[check["name"]])}</p>'
        tabular = ("layers", "worst", "prompts" if check["name"] == "logits" else "")
        plain = {key: value for key, value in figures.items() if key not in tabular and value != []}
        yield _facts({_title(key): _shown(key, value) for key, value in plain.items()})
        if plot and "layers" in figures:
            picture = base64.b64encode(plot).decode()
            yield f'<img alt="Quantisation error by layer" src="data:image/png;base64,{picture}">'
        if figures.get("worst"):
            columns = ("name", "encoding", "relative_error", "largest_error", "values_beyond_bound")
            yield _records("Worst tensors", columns, figures["worst"])
        if "prompts" in tabular and "prompts" in figures:
            yield _records("Prompt", PROMPT_COLUMNS, figures["prompts"])


def _libraries(versions: Mapping[str, str | None]) -> Iterator[str]:
    if versions:
        yield "<h2>Libraries at verification</h2>"
        yield _facts({name: version or "not installed" for name, version in versions.items()})


def _title(key: str) -> str:
    return LABELS.get(key, key.replace("_", " ").capitalize())


def _shown(key: str, value: Any) -> str:
    if key == "limits":  # None is no limit
        set_limits = ((name, limit) for name, limit in value.items() if limit is not None)
        return "; ".join(f"{_title(name)} ≤ {_shown(name, limit)}" for name, limit in set_limits)
    if key == "unquantised":
        return "; ".join(f"{_title(name)} {_shown(name, item)}" for name, item in value.items())
    if isinstance(value, Mapping):
        return ", ".join(f"{_shown(inner, item)} in {inner}" for inner, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, float):
        number, unit = (100 * value, "%") if key.endswith(PERCENTAGES) else (value, "")
        digits = 3 if unit else 4
        return (f"{number:,.0f}" if 1e3 <= number < 1e9 else f"{number:.{digits}g}") + unit
    if value is None:
        return "none"
    return f"{value:,}" if type(value) is int else str(value)


def _records(title: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    heads = (title, *map(_title, columns[1:]))
    return _table(heads, ([_shown(key, row[key]) for key in columns] for row in rows))


def _facts(facts: Mapping[str, Any]) -> str:
    rows = (
        f'<tr><th scope="row">{escape(key)}</th>{_cell(_shown(key, value))}</tr>'
        for key, value in facts.items()
    )
    return f"<div><table>{''.join(rows)}</table></div>" if facts else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    return f"<div><table><tr>{head}</tr>{body}</table></div>"


def _cell(value: object) -> str:
    return "<td>" + DIGEST.sub(r"<code>\g<0></code>", escape(str(value))) + "</td>"
