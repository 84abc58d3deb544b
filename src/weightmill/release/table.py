"""The models of a release with their figures, and quality.tsv."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from weightmill.release.facts import Facts, Model

FIGURES = ("kl_divergence", "top1_agreement", "perplexity")
FIGURES_BY_TASK = {"embed": ("cosine",), "rerank": ("score_error",)}
# Past any of these, a file's quality has collapsed.
MOST_KL, MOST_PERPLEXITY_FACTOR, LEAST_COSINE, MOST_SHARE_OF_SPREAD = 0.5, 2, 0.9, 0.5
USUAL = "Q4_K_M"


@dataclass(frozen=True)
class Row:
    model: Model
    figures: Mapping[str, float]  # empty if it was not measured

    @property
    def distance(self) -> tuple[float, float]:
        """From the unquantised model, with its standard error."""
        name = next(n for n in ("kl_divergence", "cosine", "score_error") if n in self.figures)
        value = self.figures[name]
        return 1 - value if name == "cosine" else value, self.figures[f"{name}_se"]

    @property
    def collapse(self) -> str | None:
        """The figures that show it, if the quality has collapsed."""
        figure = self.figures.get
        if "kl_divergence" in self.figures:
            divergence, own = figure("kl_divergence", 0), figure("perplexity", 0)
            exact = figure("reference_perplexity", 0)
            if divergence > MOST_KL or own > MOST_PERPLEXITY_FACTOR * exact:
                return (
                    f"its KL divergence is {divergence:.2f}, and its perplexity is {own:,.1f} "
                    f"where the unquantised model's is {exact:,.1f}"
                )
        if (cosine := figure("cosine", 1)) < LEAST_COSINE:
            return f"its embeddings have a cosine of {cosine:.2f} with the unquantised model's"
        error, spread = figure("score_error", 0), figure("score_spread", 0)
        if error > MOST_SHARE_OF_SPREAD * spread:
            return f"its scores are off by {error:.2g}, and their whole spread is {spread:.2g}"
        return None


def rows_of(facts: Facts, figures: Mapping[str, Mapping[str, float]]) -> list[Row]:
    return [Row(model, figures.get(model.label, {})) for model in facts.models]


def published(rows: Sequence[Row]) -> list[Row]:
    """The largest first."""
    kept = (row for row in rows if row.model.files)
    return sorted(kept, key=lambda row: (-row.model.nbytes, row.model.label))


def fitted_pairs(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Each measured fitted model, with the named type of its size."""
    by_label = {row.model.label: row for row in rows if row.figures}
    return [(row, by_label[row.model.peer]) for row in by_label.values() if row.model.peer]


def is_better(fitted: Row, named: Row) -> bool:
    return fitted.distance[0] < named.distance[0]


def suggested(rows: Sequence[Row]) -> Row:
    """The model that the examples and the Modelfile use."""
    worse = [fitted for fitted, named in fitted_pairs(rows) if not is_better(fitted, named)]

    def rank(row: Row) -> tuple[float, bool, bool, bool]:
        label, lost = row.model.label, row.distance[0] if row.collapse else 0
        return lost, row in worse, label != f"FIT-{USUAL}", label != USUAL

    return min((row for row in rows if row.model.files), key=rank)


def worth_their_size(rows: Sequence[Row]) -> list[Row]:
    """The largest first, without those that have collapsed or that a smaller one beats."""
    sound = [row for row in published(rows) if not row.collapse]
    return [
        row
        for number, row in enumerate(sound)
        if not row.figures
        or all(row.distance[0] < less.distance[0] for less in sound[number + 1 :])
    ]


def table(facts: Facts, rows: Sequence[Row]) -> str:
    """A figure that was not measured is an empty cell."""
    columns = [
        f"{name}{ending}"
        for names in (FIGURES, FIGURES_BY_TASK.get(facts.task, ()))
        for ending in ("", "_se")
        for name in names
    ]
    lines = [["file", "dtype", "bytes", "bits_per_weight", *columns]]
    for row in published(rows):
        model = row.model
        cells = (f"{row.figures[name]:.8g}" if name in row.figures else "" for name in columns)
        sizes = (str(model.nbytes), f"{model.bits_per_weight:.3f}")
        lines.append([model.files[0], model.label.lower(), *sizes, *cells])
    return "".join("\t".join(line) + "\n" for line in lines)
