"""The one place that uses the `tokenizers` library, whose interface changed with version 1.0."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class JsonTokenizer:
    """A tokenizer.json as the library runs it, without the file's padding and truncation."""

    def __init__(self, text: str) -> None:
        from tokenizers import Tokenizer

        with _as_value_error():
            tokenizer: Any = Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):
                tokenizer.padding = tokenizer.truncation = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_padding()
                tokenizer.no_truncation()
        self._tokenizer, self._takes_pairs = tokenizer, not hasattr(tokenizer, "no_padding")

    def encode(self, text: str | tuple[str, str], special: bool = True) -> list[int]:
        """`special` adds what frames a text or a pair of texts, such as BOS."""
        texts = (text,) if isinstance(text, str) or self._takes_pairs else text
        with _as_value_error():
            return list(self._tokenizer.encode(*texts, add_special_tokens=special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        # The library raises bare Exception, and a panic in it derives from BaseException.
        raise ValueError(f"the tokenizers library refuses it ({error})") from None
