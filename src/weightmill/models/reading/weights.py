"""A checkpoint's tensors as a family takes them, with an account of every one."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, warn
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.mtp import mtp_prefixes, warn_of_absent_mtp
from weightmill.sources.checkpoints.packings.unpack import is_spare_bias
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Tensor

NUMBER = re.compile(r"\d+(?=\.)")
MOST_NAMES_SHOWN = 8
# A config that is not its checkpoint's can ask for millions of tensors.
MOST_MISSING = 1 << 14

# The first BERT checkpoints kept TensorFlow's names.
OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Weights:
    """Names are without the family's prefix. FP8 is widened, and any adapter is merged.

    `family` is the table, of which only the title and the names are used.
    A tensor that is absent or unfit is noted and stood in for, so that `finish` reports them all.
    """

    def __init__(
        self,
        family: Any,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Tensor],
        prefixes: Sequence[str] = (),
    ) -> None:
        self.family, self.checkpoint, self._tensors = family, checkpoint, tensors
        self.checks: list[Recipe] = []  # recipes of no bytes that refuse a source by its values
        self.mtp = mtp_prefixes(checkpoint.config, tensors)  # as saved, of the layers present
        starts = "|".join(
            map(re.escape, sorted((*prefixes, family.prefix, "model."), key=len, reverse=True))
        )
        prefix = re.compile(f"^{re.escape(_holder(family, tensors, prefixes))}(?:{starts})?")
        self.renamed = renaming({**OLD_NORMS, **family.renames})
        self._saved_as = {self.renamed(prefix.sub("", name)): name for name in sorted(tensors)}
        self.stand_ins: dict[str, Tensor] = {}  # for those missing, by their first spelling
        self.most_missing: float = MOST_MISSING
        self._used: set[str] = set()
        self._missing: list[Sequence[str]] = []
        self._unfit: dict[str, list[str]] = {}
        self._vocabulary: Vocabulary | None = None

    @property
    def is_faulty(self) -> bool:
        return bool(self._missing or self._unfit)

    def has(self, name: str) -> bool:
        return name in self._saved_as

    def full_name(self, name: str) -> str:
        """With the checkpoint's prefix. Empty if there is no such tensor."""
        return self._saved_as.get(name, "")

    def peek(self, name: str) -> Tensor | None:
        """The tensor, neither checked nor counted as used."""
        return self._tensors[self._saved_as[name]] if self.has(name) else None

    def ignore(self, *starts: str) -> None:
        """Account for the tensors whose names start so, as ones that the model does not use."""
        self._used.update(name for key, name in self._saved_as.items() if key.startswith(starts))

    def alias(self, name: str, saved_name: str) -> None:
        self._saved_as[name] = self._saved_as[saved_name]

    def take(self, name: str | Sequence[str], *shape: int, dtype: str | None = None) -> Tensor:
        """The tensor under the first of the names that exists. Any float, unless `dtype` says."""
        names = (name,) if isinstance(name, str) else name
        saved_name = next(filter(None, map(self._saved_as.get, names)), None)
        if saved_name is None:
            self._missing.append(names)
            self.stand_ins[names[0]] = Tensor(names[0], dtype or "F32", shape)
            if len(self._missing) > self.most_missing:
                self._report_missing(problems := Problems())
                problems.raise_if_any()
        else:
            tensor, is_new = self._tensors[saved_name], saved_name not in self._used
            self._used.add(saved_name)
            if not (complaint := _unfit(tensor, shape, dtype)):
                return tensor
            if is_new:
                self._unfit.setdefault(complaint, []).append(saved_name)
        return Tensor(names[0], dtype or "F32", shape)

    def vocabulary(self, rows: int) -> Vocabulary:
        """The tokenizer, padded to the rows of the embedding."""
        if self._vocabulary is None:
            self._vocabulary = read_vocabulary(self.checkpoint, rows)
        return self._vocabulary

    def account(self, problems: Problems) -> None:
        """Record what is missing, unfit or left over, apart from MTP layers."""
        label = self.checkpoint.label
        self._report_missing(problems)
        for complaint, names in self._unfit.items():
            problems.add(f"{label}: {_listed(names)}: {complaint}")
        if spare := [name for name in self._left() if not name.startswith(self.mtp)]:
            problems.add(
                f"{label} holds {_listed(spare)}, which the {self.family.title} model in its "
                "config.json has no place for. Correct config.json, or remove what the model does "
                "not use."
            )

    def finish(self, rows: int) -> Vocabulary:
        """Refuse the faults of the tensors together with those of the tokenizer."""
        self.account(problems := Problems())
        with problems.gathering():
            self.vocabulary(rows)
        problems.raise_if_any()
        warn_of_absent_mtp(self.checkpoint.config, self.mtp)
        left = self._left()
        if dropped := [start for start in self.mtp if any(n.startswith(start) for n in left)]:
            warn(
                f"{self.checkpoint.label} has MTP layers ({', '.join(dropped)}), which this format "
                "cannot hold. They are left out; they serve speculative decoding only."
            )
        return self.vocabulary(rows)

    def _left(self) -> list[str]:
        return [n for n in sorted(self._tensors.keys() - self._used) if not self._is_buffer(n)]

    def _is_buffer(self, name: str) -> bool:
        if is_spare_bias(name, self.checkpoint.tensors):
            return True
        return any(name == end or name.endswith(f".{end}") for end in self.family.ignored)

    def _report_missing(self, problems: Problems) -> None:
        """Spelled as the checkpoint spells the same tensor of other layers, where it has one."""
        if not self._missing:
            return
        prefixes = {
            NUMBER.sub("", short): name.removesuffix(short)
            for short, name in self._saved_as.items()
            if name.endswith(short)
        }
        usual = max(prefixes.values(), key=len, default="")
        names = []
        for shorts in self._missing:
            short = next((s for s in shorts if NUMBER.sub("", s) in prefixes), shorts[0])
            outer = short.startswith(self.family.head)
            names.append(prefixes.get(NUMBER.sub("", short), "" if outer else usual) + short)
        problems.add(
            f"{self.checkpoint.label} lacks {_listed(list(dict.fromkeys(names)))}. Its config.json "
            f"describes a {self.family.title} model that needs each: check that the checkpoint is "
            "complete and that config.json is its own."
        )


def _holder(family: Any, names: Collection[str], prefixes: Sequence[str]) -> str:
    """What all names start with because a trainer held the model in an attribute, as "net."."""
    start = next(iter(names), "").partition(".")[0] + "."
    ends = [f"{prefix}{family.embedding}.weight" for prefix in ("", family.prefix, *prefixes)]
    is_held = not any(end in names for end in ends) and any(start + end in names for end in ends)
    return start if is_held and all(name.startswith(start) for name in names) else ""


def renaming(words: Mapping[str, str]) -> Callable[[str], str]:
    """Replaces whole steps of a name, the longest run first. `words` is not empty."""
    old = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return partial(re.compile(rf"(?<![^.])(?:{old})(?![^.])").sub, lambda found: words[found[0]])


def _unfit(tensor: Tensor, shape: tuple[int, ...], dtype: str | None) -> str | None:
    if dtype is None and tensor.dtype not in FLOATS:
        return (
            f"the type is {tensor.dtype}, and weights must be floats or FP8 with scales. Convert "
            "the checkpoint that this one was quantised from."
        )
    if dtype not in (None, tensor.dtype):
        return f"the type is {tensor.dtype}, and must be {dtype}."
    if tensor.shape != shape:
        return (
            f"the shape is {list(tensor.shape)}, and config.json implies {list(shape)}. Check that "
            "config.json belongs to these weights."
        )
    return None


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:MOST_NAMES_SHOWN])
    more = len(names) - MOST_NAMES_SHOWN
    return f"{text} and {more} more" if more > 0 else text
