"""The bytes of a GGUF file whose tensors have their encodings, whole or in pieces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError, warn
from weightmill.formats.gguf.header import (
    TensorInfo,
    pack_fields,
    pack_preamble,
    pack_tensor,
    padding,
)
from weightmill.formats.gguf.source import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS, piece_name
from weightmill.layout import Export, Piece, nbytes
from weightmill.tensors.recipes.recipe import Recipe


@dataclass(frozen=True)
class Encoded:
    info: TensorInfo  # whose offset the file sets
    pieces: Sequence[Piece]


@dataclass(frozen=True)
class GgufFile:
    fields: Mapping[str, GGUFValue]
    tensors: Sequence[Encoded]
    checks: Sequence[Recipe] = ()

    @property
    def alignment(self) -> int:
        field = self.fields.get(Keys.General.ALIGNMENT)
        return GGUF_DEFAULT_ALIGNMENT if field is None else int(field.value)

    @property
    def sizes(self) -> list[int]:
        """Of the tensors, each with its padding."""
        alignment = self.alignment
        return [-(-tensor.info.nbytes // alignment) * alignment for tensor in self.tensors]


def file_layout(file: GgufFile) -> list[Piece]:
    """The bytes of the file, in order."""
    pieces = _header(file)
    for tensor in file.tensors:
        pieces += tensor.pieces
        if gap := padding(tensor.info.nbytes, file.alignment):
            pieces.append(gap)
    return [*pieces, *file.checks]


def split(file: GgufFile, stem: str, most_bytes: int) -> dict[str, list[Piece]]:
    """The file by its name or, if it is too large, the pieces that llama-gguf-split makes of it.

    That program's limit is on the tensors alone. Ours is on files, so a header comes off it.
    """
    whole = file_layout(file)
    if sum(map(nbytes, whole)) <= most_bytes:
        return {f"{stem}.gguf": whole}
    header = sum(map(nbytes, _header(_piece(file, file.tensors, 0, 1))))
    room, filled = most_bytes - header, 0
    if room <= 0:
        raise WeightmillError(
            f"max_file_size is {most_bytes:,} bytes, and the header of {stem}.gguf alone has "
            f"{header:,}. Raise it."
        )
    runs: list[list[Encoded]] = []
    for tensor, size in zip(file.tensors, file.sizes, strict=True):
        if not runs or filled + size > room:
            runs.append([])
            filled = 0
        runs[-1].append(tensor)
        filled += size
    pieces = {
        piece_name(stem, number, len(runs)): file_layout(_piece(file, run, number, len(runs)))
        for number, run in enumerate(runs)
    }
    for (name, layout), run in zip(pieces.items(), runs, strict=True):
        if sum(map(nbytes, layout)) > most_bytes:
            warn(f"{name} is over max_file_size, because {run[0].info.name} cannot be split.")
    return pieces


def _piece(file: GgufFile, tensors: Sequence[Encoded], number: int, count: int) -> GgufFile:
    kept = {k: v for k, v in file.fields.items() if number == 0 or k == Keys.General.ALIGNMENT}
    kept[SPLIT_NUMBER] = GGUFValue(number, GGUFValueType.UINT16)
    kept[SPLIT_TENSORS] = GGUFValue(len(file.tensors), GGUFValueType.INT32)
    kept[SPLIT_COUNT] = GGUFValue(count, GGUFValueType.UINT16)
    return GgufFile(kept, tensors, file.checks if number == 0 else ())


def _header(file: GgufFile) -> list[Piece]:
    offsets = accumulate(file.sizes, initial=0)
    infos = (replace(t.info, offset=at) for t, at in zip(file.tensors, offsets, strict=False))
    pieces: list[Piece] = [
        pack_preamble(len(file.tensors), len(file.fields)),
        *_fields(file.fields),
        b"".join(map(pack_tensor, infos)),
    ]
    gap = padding(sum(map(nbytes, pieces)), file.alignment)
    return [*pieces, gap] if gap else pieces


def _fields(fields: Mapping[str, GGUFValue]) -> Iterator[Piece]:
    for is_tokenizer, keys in groupby(fields, lambda key: key.startswith("tokenizer.")):
        data = pack_fields({key: fields[key] for key in keys})
        yield Export("export_tokenizer", data) if is_tokenizer else data
