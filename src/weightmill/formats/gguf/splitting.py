"""llama.cpp's names for the ways in which a byte-level BPE splits text before it merges.

A name selects a fixed list of patterns, applied in turn. A tokenizer is recognised by reducing its
pre-tokenizer to such a list, so its vocabulary has no say.
"""

import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightmill.sources.tokenizers.patterns import (
    CONTRACTIONS,
    GPT2,
    GPT4O,
    KIMI,
    LLAMA3,
    QWEN2,
    QWEN35,
    SPACES,
    TEKKEN,
)
from weightmill.sources.tokenizers.stages import Stage, steps


class Splitting(NamedTuple):
    name: str
    ignores_merges: bool = False  # whether a word that is a token is taken whole
    # llama.cpp leaves out a split. That shows only if a merge makes a token that this finds.
    spanning: str = ""
    # Published models that split so take words whole, and no name does. A few tokens show it.
    nearly_whole: bool = False


_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PUNCTUATION = r"[\p{P}$+<=>^~|`]+"
_DIGIT, _DIGIT_RUN, _THREE_DIGITS = "[0-9]", "[0-9]+", "[0-9][0-9][0-9]"

_SEED_CODER = QWEN2.replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+")
_EXAONE_MOE = QWEN2.replace(r"?\p{L}+", r"?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+").replace(
    r"+[\r\n]*", r"+[\r\n/]?"
)
_JAIS2 = LLAMA3.removesuffix(r"\s+(?!\S)|\s+") + "".join(
    [*(rf"\s{{{512 >> halvings}}}(?!\S)|" for halvings in range(8)), r"\s{1,2}(?!\S)|\s"]
)
_YOUTU = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    f"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}",
    GPT4O.replace("{1,3}", ""),
)
_STOPS = ".,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c"
_BLOOM = rf" ?[^(\s|{_STOPS})]+"
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _HAN_AND_HANGUL,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _HAN_AND_KANA,
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + SPACES,
)

KNOWN: dict[tuple[str, ...], tuple[Splitting, ...]] = {
    (GPT2,): (Splitting("gpt-2"),),
    (r"\p{N}", GPT2): (Splitting("smollm"),),
    (QWEN2,): (Splitting("qwen2"),),
    (QWEN35,): (Splitting("qwen35"),),
    (LLAMA3,): (Splitting("llama-bpe", ignores_merges=True), Splitting("dbrx")),
    (TEKKEN,): (Splitting("tekken", ignores_merges=True),),
    (GPT4O,): (Splitting("gpt-4o", nearly_whole=True),),
    (_SEED_CODER,): (Splitting("seed-coder"),),
    (_EXAONE_MOE,): (Splitting("exaone-moe"),),
    (_JAIS2,): (Splitting("jais-2"),),
    (KIMI,): (Splitting("kimi-k2", nearly_whole=True),),
    _YOUTU: (Splitting("youtu", ignores_merges=True),),
    (r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O): (Splitting("tiny_aya"),),
    (_BLOOM,): (Splitting("bloom"),),
    (_BLOOM, r"\p{N}"): (Splitting("viking"),),
    (_PUNCTUATION, GPT2, _DIGIT_RUN, _THREE_DIGITS): (
        Splitting("falcon", spanning="[^0-9][0-9]|[0-9][^0-9]"),
    ),
    (_PUNCTUATION, GPT2, _DIGIT): (Splitting("falcon", spanning=".[0-9]|[0-9]."),),
    (_PUNCTUATION, GPT2, _THREE_DIGITS): (Splitting("falcon"),),
    (*_DEEPSEEK_LLM, r"\p{N}"): (Splitting("deepseek-llm", spanning="[0-9][0-9]"),),
    (*_DEEPSEEK_LLM, r"\p{N}+"): (Splitting("deepseek-llm"),),
    _DEEPSEEK_CODER: (Splitting("deepseek-coder"),),
    _DEEPSEEK_V3: (Splitting("deepseek-v3"),),
}
# These leave no text between their matches, so to keep only the matches is to isolate them.
_COVERING = frozenset({GPT2, QWEN2, QWEN35, LLAMA3, TEKKEN, GPT4O, KIMI})
# Other ways to write the same thing. No match depends on tiktoken's possessive quantifiers.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": CONTRACTIONS,
    "'(?i:[sdmt]|ll|ve|re)": CONTRACTIONS,
    r"\p{N}]?+": r"\p{N}]?",
    r"\p{N}]++": r"\p{N}]+",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    "{1}": "",
    f"[{_STOPS}]": _STOPS,
    # Editors compose the Ohm and Kelvin signs in it.
    unicodedata.normalize("NFC", _CASED_LETTERS): _CASED_LETTERS,
}


def recognise(definition: Mapping[str, Any]) -> Splitting | None:
    """The name under which llama.cpp splits text as this tokenizer does, if we know one."""
    patterns: list[str] = []
    in_bytes = False
    for step in steps(definition, "pre_tokenizer"):
        if step["type"] == "ByteLevel" and not in_bytes and not step["add_prefix_space"]:
            patterns += [GPT2] * step["use_regex"]
            in_bytes = True
        elif in_bytes:
            # Once the text is spelled in bytes, only patterns for ASCII mean what they say.
            pattern = _pattern(step).replace(r"\p{N}", _DIGIT)
            patterns.append(pattern if pattern in (_DIGIT, _DIGIT_RUN, _THREE_DIGITS) else "")
        else:
            patterns.append(_pattern(step))
    candidates = KNOWN.get(tuple(patterns), ()) if in_bytes else ()
    wanted = definition["model"]["ignore_merges"]
    return min(candidates, key=lambda known: known.ignores_merges != wanted, default=None)


def _pattern(step: Stage) -> str:
    """The pattern whose matches the step isolates, or none."""
    if step["type"] == "Digits":
        return r"\p{N}" if step["individual_digits"] else r"\p{N}+"
    if step == {"type": "Punctuation", "behavior": "Contiguous"}:
        return _PUNCTUATION
    if step["type"] != "Split":
        return ""
    pattern = str(step["pattern"].get("Regex", ""))
    for other, ours in _SPELLINGS.items():
        pattern = pattern.replace(other, ours)
    if (pattern, step["behavior"]) == ("[0-9]", "Contiguous"):
        return _DIGIT_RUN
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and pattern in _COVERING
    return pattern if step["behavior"] == "Isolated" or keeps_matches else ""
