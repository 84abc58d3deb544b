"""A file's own fields over the source's values, on which the mapping is proved at tight limits."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGUFValue

from weightmill.dtypes import Array
from weightmill.formats.gguf.header import (
    TensorInfo,
    copied_fields,
    pack_fields,
    pack_preamble,
    pack_tensor,
    padding,
    read_header,
)
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.verification.checks import NotRun
from weightmill.verification.gguf.tensors import values_of

# These say how the tensors were stored, so the files of one release differ in nothing else.
OF_STORAGE = ("split.", "quantize.", "general.alignment", "general.file_type")


def fields_in(path: Path) -> dict[str, GGUFValue]:
    fields = copied_fields(path, read_header(path))
    return {key: field for key, field in fields.items() if not key.startswith(OF_STORAGE)}


@contextmanager
def unquantised(fields: Mapping[str, GGUFValue], model: GgufModel) -> Iterator[Path]:
    """A temporary file with the model's tensors in float32."""
    table, size = [], 0
    for tensor in model.tensors:
        encoding = tensor.packed if tensor.packed and _is_whole_numbers(tensor) else "f32"
        table.append(TensorInfo(tensor.name, encoding, tensor.shape, size))
        size += table[-1].nbytes + len(padding(table[-1].nbytes))
    with TemporaryDirectory(prefix="weightmill-") as folder:
        if size > shutil.disk_usage(folder).free:
            raise NotRun(
                f"the unquantised model takes {size / 2**30:.1f} GiB, more than is free for "
                "temporary files. Set TMPDIR to a folder with more room."
            )
        path = Path(folder, "unquantised.gguf")
        with path.open("wb") as file:
            file.write(pack_preamble(len(table), len(fields)) + pack_fields(fields))
            file.writelines(map(pack_tensor, table))
            for tensor in model.tensors:
                file.write(padding(file.tell()))
                file.writelines(chunk.data for chunk in _chunks(tensor))
            file.write(padding(file.tell()))
        yield path


def _is_whole_numbers(tensor: Placed) -> bool:
    return tensor.packed in ("i8", "i16", "i32", "i64")


def _chunks(tensor: Placed) -> Iterator[Array]:
    is_kept = _is_whole_numbers(tensor)
    for part in tensor.parts if is_kept else values_of(tensor):
        for chunk in part.chunks():
            yield np.ascontiguousarray(chunk, None if is_kept else np.float32)
