"""README.md of a release: a model card for the hub. Text from the source stays text."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from urllib.parse import quote

import yaml

from weightmill import __version__
from weightmill.formats.cards.front import HUB
from weightmill.progress import human_size
from weightmill.release.facts import MODELFILE, PLOT, TABLE, Facts
from weightmill.release.table import Row

_PIPELINES = {
    "generate": "text-generation",
    "embed": "feature-extraction",
    "rerank": "text-ranking",
}
# Each figure's heading, its factor and its decimals.
_COLUMNS = {
    "kl_divergence": ("KL divergence", 1, 5),
    "top1_agreement": ("Same top token, %", 100, 1),
    "perplexity": ("Perplexity", 1, 2),
    "cosine": ("Cosine", 1, 6),
    "score_error": ("Score error", 1, 4),
}


def model_card(facts: Facts, rows: Sequence[Row]) -> str:
    blocks = [
        f"---\n{_front_matter(facts)}---",
        f"# {_text(facts.name)} GGUF",
        _introduction(facts),
        "## Files",
        _table(rows),
        *_other_files(facts),
        "## Quality",
        *_quality(facts, rows[0].figures),
        "## Running",
        *_running(facts),
        "## Rebuilding",
        *_rebuilding(facts),
    ]
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    """One line that Markdown and HTML show as it is."""
    plain = escape("".join(c if c.isprintable() else " " for c in text), quote=False)
    return re.sub(r"[\\`*\[\]{}#|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def _link(file: str) -> str:
    return f"[{_text(file)}](./{quote(file)})"


def _commands(*lines: Sequence[str]) -> str:
    text = "\n".join(map(shlex.join, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{text}\n{fence}"


def _front_matter(facts: Facts) -> str:
    card, licences = facts.card, list(facts.card.licenses)
    bases = [facts.quantises] if facts.quantises else list(card.base_models)
    matter = {
        "license": licences if licences[1:] else "".join(licences),
        "license_name": card.license_name,
        "license_link": card.license_link,
        "language": list(card.languages),
        "base_model": bases if bases[1:] else "".join(bases),
        "base_model_relation": "quantized" if facts.quantises else "",
        "library_name": "gguf",
        "pipeline_tag": "image-text-to-text" if facts.projector else _PIPELINES.get(facts.task),
        "tags": ["gguf", "llama.cpp", *(["imatrix"] if facts.matrix else [])],
    }

    def one_line(value: object) -> object:
        """A line of dashes inside a value would end the front matter."""
        return (
            list(map(one_line, value)) if isinstance(value, list) else " ".join(str(value).split())
        )

    stated = {key: one_line(value) for key, value in matter.items() if value}
    return yaml.safe_dump(stated, sort_keys=False, width=1 << 30)


def _introduction(facts: Facts) -> str:
    def links(repos: Sequence[str]) -> str:
        return " and ".join(f"[{_text(repo)}]({HUB}/{quote(repo)})" for repo in repos)

    subject = links([facts.quantises]) if facts.quantises else _text(facts.name)
    if facts.card.base_models and not facts.quantises:
        subject += f", which is based on {links(facts.card.base_models)}"
    context = f", with a context of {facts.context:,} tokens" if facts.context else ""
    licence = facts.card.license_name or ",".join(facts.card.licenses)
    return f"GGUF files of {subject}. llama.cpp runs them as `{facts.architecture}`{context}. " + (
        f"The licence is {_text(licence)}." if licence else "The source states no licence."
    )


def _table(rows: Sequence[Row]) -> str:
    columns = {name: column for name, column in _COLUMNS.items() if name in rows[0].figures}
    lines = [["File", "Type", "Size", "Bits per weight", *(c[0] for c in columns.values())]]
    lines.append(["---", "---", *["---:"] * (2 + len(columns))])
    for row in rows:
        figures = (
            " ± ".join(f"{factor * row.figures[name + e]:.{decimals}f}" for e in ("", "_se"))
            for name, (_, factor, decimals) in columns.items()
        )
        files, size = "<br>".join(map(_link, row.files)), human_size(row.nbytes)
        lines.append([files, row.label, size, f"{row.bits_per_weight:.2f}", *figures])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _other_files(facts: Facts) -> Iterator[str]:
    if any(pieces[1:] for pieces in facts.files.values()):
        yield "Download all the pieces of a split file into one folder, and name the first."
    if facts.projector:
        yield f"{_link(facts.projector)} is the vision projector, which pictures need."
    if facts.matrix:
        yield f"Types below 8 bits were made with the importance matrix {_link(facts.matrix)}."


def _quality(facts: Facts, figures: Mapping[str, float]) -> Iterator[str]:
    if not figures:
        reason = facts.unmeasurable or "llama.cpp was not installed where the files were built"
        yield f"Quality was not measured: {reason}. {_link(TABLE)} has only the sizes."
        return
    yield f"![Size against distance from the unquantised model](./{PLOT})"
    text = "the publisher's own text" if facts.evaluation else "weightmill's built-in text"
    count = f"{figures['count']:,.0f}"
    if facts.task == "generate":
        method = (
            f"The figures are means over {count} tokens of {text}, in chunks of "
            f"{figures['chunk']:.0f}. A lower KL divergence is nearer to the unquantised model, "
            f"whose perplexity is {figures['reference_perplexity']:.2f}."
        )
    elif facts.task == "embed":
        method = f"The cosine between the two embeddings is a mean over {count} passages of {text}."
    else:
        method = f"The score error is the mean absolute difference over {count} pairs from {text}."
    yield (
        f"Each file was compared with the unquantised model in llama.cpp. {method} After ± is the "
        f"standard error. The figures may vary with the CPU, and are also in {_link(TABLE)}."
    )
    if facts.is_calibration:
        yield "The importance matrix was computed on the same text, which flatters these figures."


def _running(facts: Facts) -> Iterator[str]:
    model = ["-m", facts.files[facts.suggested][0]]
    model += ["--mmproj", facts.projector] if facts.projector else []
    yield "With llama.cpp:"
    if facts.task in ("embed", "rerank"):
        yield _commands(
            ["llama-server", *model, "--embedding" if facts.task == "embed" else "--rerank"]
        )
    elif facts.has_template:
        yield _commands(["llama-cli", *model], ["llama-server", *model])
    else:
        yield _commands(["llama-completion", *model, "-p", "Your text"])
    if facts.task in ("generate", "embed"):
        tag = "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", facts.name.lower()))[:64] or "model"
        yield f"With Ollama, from this folder. {_link(MODELFILE)} names the {facts.suggested} file:"
        chat = [["ollama", "run", tag]] if facts.task == "generate" else []
        yield _commands(["ollama", "create", tag, "-f", MODELFILE], *chat)


def _rebuilding(facts: Facts) -> Iterator[str]:
    yield (
        f"The files were made by weightmill {__version__}. `sha256sum -c SHA256SUMS` checks a "
        "download. From the same source, this gives the same GGUF files:"
    )
    settings = [f"{name}={value}" for name, value in facts.rebuild.items()]
    yield _commands(["weightmill", "build", "output/release", "--config", *settings])
