"""Text to ids and back, from model_tokenizer.bin alone.

It merges as the runtime's reader does, but finds BOS and the byte tokens in the file, where that
reader assumes their ids.
"""

import heapq
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.formats.ncnn.read import Token, is_byte_level, read_tokens, spelled
from weightmill.formats.ncnn.tokenizer import BOS, EOS, NEVER_MERGED


class ScoreCodec:
    def __init__(self, tokens: tuple[Token, ...]) -> None:
        self._tokens = tokens
        self._spelled = spelled(tokens)
        self._byte_level = is_byte_level(tokens)
        self._ids = {text: number for number, (_, text) in enumerate(tokens)}
        self._start = [self._ids[BOS]] if BOS in self._ids else []
        self.stop_ids = (self._ids[EOS],) if EOS in self._ids else ()
        special = [text for score, text in tokens if score <= NEVER_MERGED and text]
        choices = b"|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        self._special = re.compile(b"(%s)" % (choices or b"(?!)"))

    def encode(self, text: str) -> list[int]:
        if text and not self._byte_level and not text.startswith(" "):
            text = f" {text}"
        ids = list(self._start)
        for place, run in enumerate(self._special.split(text.encode(errors="replace"))):
            ids += [self._ids[run]] if place % 2 else self._merged(list(self._smallest(run)))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        for number in ids:
            if not 0 <= number < len(self._tokens):
                raise WeightmillError(
                    f"The tokenizer has no token {number}. Build it from the graph's source."
                )
        shown = [number for number in ids if number not in (*self._start, *self.stop_ids)]
        text = b"".join(self._spelled[number] for number in shown).decode(errors="replace")
        return text if self._byte_level else text.removeprefix(" ")

    def _smallest(self, run: bytes) -> Iterator[int]:
        """A token for each byte, or with SentencePiece for each character that has one."""
        pattern = rb"(?s)." if self._byte_level else rb"(?s).[\x80-\xbf]*"
        for unit in re.findall(pattern, run):
            texts = [unit] if unit in self._ids else [b"<0x%02X>" % byte for byte in unit]
            if not all(text in self._ids for text in texts):
                texts = [b"<unk>"]
            if texts[0] not in self._ids:
                raise WeightmillError(f"The tokenizer has no token for {unit!r} in the text.")
            yield from (self._ids[text] for text in texts)

    def _merged(self, ids: list[int]) -> list[int]:
        """Merge the pair whose text scores highest, the leftmost of equals, until none is left."""
        end = len(ids)
        after, before = list(range(1, end + 1)), list(range(-1, end))
        queue: list[tuple[float, int, int, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (right := after[left]) < end:
                pair = ids[left], ids[right]
                made = self._ids.get(self._tokens[pair[0]].text + self._tokens[pair[1]].text)
                if made is not None and self._tokens[made].score > NEVER_MERGED:
                    heapq.heappush(queue, (-self._tokens[made].score, left, *pair, made))

        for place in range(end):
            offer(place)
        while queue:
            _, left, first, second, made = heapq.heappop(queue)
            right = after[left]
            if ids[left] == first and right < end and ids[right] == second:
                ids[left], ids[right] = made, -1
                after[left], before[after[right]] = after[right], left
                offer(before[left])
                offer(left)
        return [number for number in ids if number >= 0]


def load_codec(path: Path) -> ScoreCodec:
    return ScoreCodec(read_tokens(path))
