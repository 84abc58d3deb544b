"""Added tokens that swallow the spaces beside them, or match only as whole words."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from weightmill.sources.tokenizers.chat import Unrenderable, example_prompt
from weightmill.sources.tokenizers.declarations import Added

_MARKUP = re.compile(r"<.*>|\[.*\]")


def felt_stripping(
    added: Iterable[Added], template: str | None, named: Mapping[str, str]
) -> str | None:
    """A token whose options change the ids of plain text, or of what the chat template writes.

    Others, such as <mask>, do so only in a text that spells them out beside a space.
    """
    flagged = [token for token in added if token.lstrip or token.rstrip or token.single_word]
    prompt = ""
    if flagged and template:
        with suppress(Unrenderable):
            prompt = example_prompt(template, named)
    for token in flagged:
        name = re.escape(token.content)
        places = {
            rf"\s{name}": token.lstrip,
            rf"{name}\s": token.rstrip,
            rf"\w{name}|{name}\w": token.single_word,
        }
        is_text = not token.special and not _MARKUP.fullmatch(token.content)
        if is_text or re.search("|".join(filter(places.get, places)), prompt):
            return token.content
    return None
