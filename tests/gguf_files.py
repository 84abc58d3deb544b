"""GGUF files for tests that are about the format and not about the engine."""

import gguf
from support import settings_for

from weightmill.formats.gguf.write import describe
from weightmill.formats.inputs import Sources
from weightmill.layout import Export


def write_gguf(source, name="model.gguf", **settings):
    """Write the layout beside the source's folder, and return its path."""
    resolved = settings_for(source.parent, source=source, **{"dtype": "f32", **settings})
    return write_pieces(source.parent / name, describe(Sources(resolved), resolved))


def write_pieces(path, pieces):
    with open(path, "wb") as file:
        for piece in pieces:
            if isinstance(piece, bytes | Export):
                file.write(piece if isinstance(piece, bytes) else piece.data)
            else:
                file.writelines(chunk.tobytes() for chunk in piece.chunks())
    return path


def fields_of(path):
    """As the gguf package reads them."""
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
