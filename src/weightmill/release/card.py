"""README.md of a release: a model card for the hub."""

import re
from collections.abc import Iterator, Mapping, Sequence

from weightmill import __version__
from weightmill.formats.cards.markdown import commands, limits, link, text
from weightmill.progress import human_size
from weightmill.release.facts import MATRIX, MODELFILE, PLOT, PROVENANCE, TABLE, Facts, Model
from weightmill.release.table import (
    Row,
    fitted_pairs,
    is_better,
    published,
    suggested,
    worth_their_size,
)

# Each figure's heading, its factor and its decimals.
_COLUMNS = {
    "kl_divergence": ("KL divergence", 1, 5),
    "top1_agreement": ("Same top token, %", 100, 1),
    "perplexity": ("Perplexity", 1, 2),
    "cosine": ("Cosine", 1, 6),
    "score_error": ("Score error", 1, 4),
}


def model_card(facts: Facts, rows: Sequence[Row]) -> str:
    model = suggested(rows).model
    blocks = [
        facts.opening,
        "## Files",
        _files(published(rows)),
        *_other_files(facts, published(rows)),
        *_choosing(facts, worth_their_size(rows)),
        *limits(facts.limits),
        "## Quality",
        *_quality(facts, rows),
        "## Running",
        *_llama_cpp(facts, model),
        *_ollama(facts, model),
        "## Checking and rebuilding",
        *_rebuilding(facts),
    ]
    return "\n\n".join(blocks) + "\n"


def whole_name(model: Model) -> str:
    """That of its file, or of its pieces once they are joined."""
    return re.sub(r"-00001-of-\d{5}(?=\.gguf$)", "", model.files[0])


def joining(model: Model) -> list[str]:
    return ["llama-gguf-split", "--merge", model.files[0], whole_name(model)]


def comparison(fitted: Row, named: Row) -> str:
    own, other = fitted.model, named.model
    distances = f"a distance of {fitted.distance[0]:.3g} against {named.distance[0]:.3g}"
    sizes = f"{human_size(own.nbytes)} against {human_size(other.nbytes)}"
    verdict = "is nearer to the unquantised model than"
    if not is_better(fitted, named):
        verdict = "did not come out better than"
    return (
        f"{own.label} {verdict} {other.label}, the named type of its size: {distances}, at {sizes}."
    )


def _table(headings: Sequence[str], lines: Sequence[Sequence[str]], words: int) -> str:
    """The columns after the first `words` hold figures."""
    rule = ["---" if number < words else "---:" for number in range(len(headings))]
    return "\n".join(f"| {' | '.join(line)} |" for line in (headings, rule, *lines))


def _files(rows: Sequence[Row]) -> str:
    columns = {name: column for name, column in _COLUMNS.items() if name in rows[0].figures}
    lines = []
    for row in rows:
        figures = (
            " ± ".join(f"{factor * row.figures[name + e]:.{decimals}f}" for e in ("", "_se"))
            for name, (_, factor, decimals) in columns.items()
        )
        model = row.model
        files = "<br>".join(map(link, model.files))
        label = f"{model.label} (**collapsed**)" if row.collapse else model.label
        sizes = (human_size(model.nbytes), f"{model.bits_per_weight:.2f}")
        lines.append([files, label, *sizes, *figures])
    headings = ["File", "Type", "Size", "Bits per weight", *(c[0] for c in columns.values())]
    return _table(headings, lines, words=2)


def _other_files(facts: Facts, rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row.collapse:
            yield f"**The quality of {row.model.label} has collapsed:** {row.collapse}."
    if any(row.model.files[1:] for row in rows):
        yield "Download all the pieces of a split file into one folder, and name the first."
    if any(row.model.label.startswith("FIT-") for row in rows):
        yield (
            "In a FIT file, each tensor's type and rounding were fitted to a calibration text. It "
            "runs wherever the other files do."
        )
    if patterns := facts.rebuild.get("tensor_types"):
        yield f"A CUSTOM file gives some tensors other types than its name does: {text(patterns)}."
    if facts.projector:
        yield f"{link(facts.projector)} is the vision projector, which pictures need."
    if facts.has_matrix:
        yield f"Named types below 8 bits were made with the importance matrix {link(MATRIX)}."


def _choosing(facts: Facts, rows: Sequence[Row]) -> Iterator[str]:
    if not rows:
        return
    yield "## Which file to pick"
    yield (
        "Pick the first that fits your free memory, on the GPU or in RAM. The memory is an "
        f"estimate for a context of {facts.context:,} tokens, and a longer one takes more."
    )
    lines = [
        [link(row.model.files[0]), human_size(row.model.nbytes + facts.working_bytes)]
        for row in rows
    ]
    yield _table(["File", "Memory"], lines, words=1)


def _quality(facts: Facts, rows: Sequence[Row]) -> Iterator[str]:
    if facts.unmeasured:
        yield f"Quality was not measured: {facts.unmeasured}. {link(TABLE)} has only the sizes."
        return
    yield f"![Size against distance from the unquantised model](./{PLOT})"
    yield (
        f"Each file was compared with the unquantised model in llama.cpp. "
        f"{_method(facts, rows[0].figures)} After ± is the standard error. The figures may vary "
        f"with the processor, and are also in {link(TABLE)}."
    )
    if pairs := fitted_pairs(rows):
        unaided = "" if facts.has_matrix else " The named types had no importance matrix."
        yield " ".join(comparison(*pair) for pair in pairs) + unaided
    if facts.max_kl is not None:
        yield f"Every file is within the publisher's limit on the divergence, {facts.max_kl:g}."
    if facts.is_calibration:
        yield "The files were calibrated on the same text, which flatters these figures."


def _method(facts: Facts, figures: Mapping[str, float]) -> str:
    source = "the publisher's own text" if facts.has_own_text else "weightmill's built-in text"
    count = f"{figures['count']:,.0f}"
    if facts.task == "embed":
        return f"The cosine between the two embeddings is a mean over {count} passages of {source}."
    if facts.task == "rerank":
        return f"The score error is the mean absolute difference over {count} pairs from {source}."
    return (
        f"The figures are means over {count} tokens of {source}, in chunks of "
        f"{figures['chunk']:.0f}. A lower KL divergence is nearer to the unquantised model, "
        f"whose perplexity is {figures['reference_perplexity']:.2f}."
    )


def _llama_cpp(facts: Facts, model: Model) -> Iterator[str]:
    files = ["-m", model.files[0], *(["--mmproj", facts.projector] if facts.projector else [])]
    yield "With llama.cpp:"
    if facts.task in ("embed", "rerank"):
        yield commands(
            ["llama-server", *files, "--embedding" if facts.task == "embed" else "--rerank"]
        )
    elif facts.has_template:
        yield commands(["llama-cli", *files], ["llama-server", *files])
    else:
        yield commands(["llama-completion", *files, "-p", "Your text"])


def _ollama(facts: Facts, model: Model) -> Iterator[str]:
    if refusal := facts.modelfile.refusal:
        yield f"There is no `{MODELFILE}` for Ollama: {text(refusal)}."
        return
    tag = "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", facts.name.lower()))[:64] or "model"
    joined = (
        " Ollama cannot load a split file, so join its pieces first." if model.files[1:] else ""
    )
    yield f"With Ollama, from this folder. {link(MODELFILE)} names the {model.label} file.{joined}"
    yield commands(
        *([joining(model)] if joined else []),
        ["ollama", "create", tag, "-f", MODELFILE],
        *([["ollama", "run", tag]] if facts.task == "generate" else []),
    )
    if facts.projector and not facts.modelfile.takes_projector:
        yield f"The `{MODELFILE}` leaves out the projector, with which Ollama 0.24 cannot load it."
    if facts.modelfile.notes:
        yield " ".join(facts.modelfile.notes) + " llama.cpp applies the model's own template."


def _rebuilding(facts: Facts) -> Iterator[str]:
    yield (
        f"The files were made by weightmill {__version__}, from the inputs that "
        f"{link(PROVENANCE)} records. In a download, these check it, hold it to its source, and "
        "make its GGUF files again:"
    )
    inputs = {r: facts.rebuild[r] for r in ("source", "adapter") if r in facts.rebuild}
    local = {role: f"PATH/TO/{role.upper()}" for role in facts.local}
    yield commands(
        ["sha256sum", "-c", "SHA256SUMS"],
        ["weightmill", "verify", ".", *_flags(inputs)],
        ["weightmill", "reproduce", PROVENANCE, *_flags(local)],
    )
    yield "This builds the same weights:"
    settings = [f"{name}={value}" for name, value in facts.rebuild.items()]
    yield commands(["weightmill", "build", "output/release", "--config", *settings])


def _flags(values: Mapping[str, str]) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", value)]
