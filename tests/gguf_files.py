"""GGUF files for tests that are about the format and not about the engine."""

from dataclasses import fields, is_dataclass

import gguf
from support import settings_for

from weightmill import losses
from weightmill.formats.gguf.write import describe
from weightmill.formats.inputs import Sources
from weightmill.layout import Export
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.tensor import Stored


def pieces_of(source, **settings):
    resolved = settings_for(source.parent, source=source, **{"dtype": "f32", **settings})
    with losses.accepting(resolved.accept):
        return list(describe(Sources(resolved), resolved))


def write_gguf(source, name="model.gguf", **settings):
    """Write the layout beside the source's folder, and return its path."""
    return write_pieces(source.parent / name, pieces_of(source, **settings))


def recipes_of(pieces):
    """Each recipe's tensor name, and what makes its key: its steps and the bytes that they read."""
    return [(piece.tensor.name, _steps(piece)) for piece in pieces if isinstance(piece, Recipe)]


def _steps(value):
    if isinstance(value, Stored):
        return value.shape, value.load().tobytes()
    if is_dataclass(value):
        return type(value), *(_steps(getattr(value, field.name)) for field in fields(value))
    return tuple(map(_steps, value)) if isinstance(value, tuple) else value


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
