"""model.gguf: our own layout, or what llama-quantize makes of it for a type that we lack."""

from dataclasses import replace
from pathlib import Path

from weightmill.formats.gguf import write
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import by_llama_quantize
from weightmill.layout import Derived, Layout
from weightmill.settings import Settings
from weightmill.store.digests import digest_of_file


def describe(sources: Sources, settings: Settings) -> Layout:
    layout = write.describe(sources, settings)
    is_ours = not by_llama_quantize(settings.dtype, settings.tensor_types)
    return layout if is_ours else [quantized(layout, sources, settings)]


def quantized(exact: Layout, sources: Sources, settings: Settings) -> Derived:
    matrix = None
    if settings.imatrix is not None:
        # The program reads the whole file, so provenance records it whole.
        whole = {"imatrix": Path(settings.imatrix)}
        sources.opened["imatrix"] = replace(sources.opened["imatrix"], companions=whole)
        matrix = digest_of_file(settings.imatrix)
    return Derived("quantize_gguf", list(exact), (settings.dtype, settings.tensor_types, matrix))
