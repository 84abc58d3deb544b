"""llama.cpp's names for the ways in which a byte-level BPE splits text before it merges.

A name selects a fixed list of patterns, applied in turn. A tokenizer is recognised by reducing its
pre-tokenizer to such a list, so its vocabulary has no say.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weightmill.sources.tokenizers.stages import Stage, steps
from weightmill.sources.tokenizers.vocab_merges import QWEN2_SPLIT


class Splitting(NamedTuple):
    name: str
    ignores_merges: bool = False  # whether a word that is a token is taken whole
    inexact_at: str = ""  # the text on which llama.cpp's own pattern only comes near


_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN35 = (
    _CONTRACTIONS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
)
TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}{_SIGNS}{_SPACES}"
GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}{_SIGNS}{_SPACES}"
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
)

_CASES = "combining marks and capitals outside ASCII"
KNOWN: dict[tuple[str, ...], tuple[Splitting, ...]] = {
    (GPT2,): (Splitting("gpt-2"),),
    (r"\p{N}", GPT2): (Splitting("smollm"),),
    (QWEN2_SPLIT,): (Splitting("qwen2"),),
    (QWEN35,): (Splitting("qwen35"),),
    (LLAMA3,): (Splitting("llama-bpe", ignores_merges=True), Splitting("dbrx")),
    (TEKKEN,): (Splitting("tekken", ignores_merges=True, inexact_at=_CASES),),
    (GPT4O,): (Splitting("gpt-4o", inexact_at=_CASES),),
    _DEEPSEEK_CODER: (Splitting("deepseek-coder", inexact_at="spaces outside ASCII"),),
    _DEEPSEEK_V3: (Splitting("deepseek-v3", inexact_at="a tilde"),),
}
# These leave no text between their matches, so to keep only the matches is to isolate them.
_COVERING = frozenset({GPT2, QWEN2_SPLIT, QWEN35, LLAMA3, TEKKEN, GPT4O})
_SPELLED_OUT = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"


def recognise(definition: Mapping[str, Any]) -> Splitting | None:
    """The name under which llama.cpp splits text as this tokenizer does, if it has one."""
    *splits, last = steps(definition, "pre_tokenizer") or [{"type": None}]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    patterns = (*map(_pattern, splits), *[GPT2] * last["use_regex"])
    candidates = KNOWN.get(patterns, ())
    wanted = definition["model"]["ignore_merges"]
    return min(candidates, key=lambda known: known.ignores_merges != wanted, default=None)


def _pattern(step: Stage) -> str:
    """The pattern whose matches the step isolates, or none."""
    if step["type"] == "Digits":
        return r"\p{N}" if step["individual_digits"] else r"\p{N}+"
    if step["type"] != "Split":
        return ""
    pattern = str(step["pattern"].get("Regex", "")).replace(_SPELLED_OUT, _CONTRACTIONS)
    pattern = pattern.replace("\r", r"\r").replace("\n", r"\n")
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and pattern in _COVERING
    return pattern if step["behavior"] == "Isolated" or keeps_matches else ""
