"""A model's GGUF fields and tensors, from its family's table."""

from collections.abc import Iterable
from typing import Any

from gguf import GGUFValue, GGUFValueType, GGUFWriter

from weightmill.errors import WrongTarget, warn
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.fields import decoder
from weightmill.models.gguf.limits import differences, ignored_window
from weightmill.models.gguf.tensors import place
from weightmill.models.heads.pooling import pooling_fields
from weightmill.models.heads.ranking import ranking_fields
from weightmill.models.reading.config import Config
from weightmill.models.reading.context import choose_context, longrope_context
from weightmill.models.reading.rows import Found

_WHOLE_KEYS = ("tokenizer.", "general.", "xielu.")  # which lack the architecture
_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32}


def draft(c: Config, found: Iterable[Found], context_length: int | None) -> Draft:
    """`found` is gone through only once the config has been found fit for the graph."""
    graph = c.table.graph(c)
    if graph is None:
        raise WrongTarget(f"llama.cpp has no graph for the {c.table.title} family.")
    c.graph = graph
    file = Draft(GGUFWriter(None, c.graph.name), c.saved, newer=c.graph.newer, task=c.task)
    c.longest = choose_context(c.max_seq_len, context_length, c.rope)
    if unlike := list(differences(c)):
        file.refuse(*unlike)
    c.context = _context(c, context_length)

    for_task = {"embed": pooling_fields, "rerank": ranking_fields}.get(c.task, lambda _: {})(c)
    fields = {**(c.graph.fields or decoder)(c), **for_task}
    looks_back = any(c.sliding_windows) and c.graph.windows != "any"
    if not c.causal and (looks_back or fields.get("attention.causal") is not False):
        file.refuse("attention in both directions (is_causal is false)")
    for key, value in fields.items():
        if value is not None:
            whole = key if key.startswith(_WHOLE_KEYS) else f"{c.graph.name}.{key}"
            file.writer.kv_data[0][whole] = _typed(value)

    found = list(found)
    if c.saved.is_faulty:  # The config's sizes are then not to be computed with.
        c.saved.finish(c.vocab_size)
    file.tensors.update(place(c, found))
    return file


def _context(c: Config, asked: int | None) -> int:
    context = longrope_context(c.longest, asked, c.rope, "llama.cpp")
    if 0 < (window := ignored_window(c)) < context:
        warn(
            f"llama.cpp's {c.graph.name} graph has no sliding window, so the file declares a "
            f"context of {window} tokens instead of {context}. Within it the two attend alike."
        )
        return window
    return context


def _typed(value: Any) -> GGUFValue:
    if isinstance(value, GGUFValue):
        return value
    return GGUFValue(value, _TYPES.get(type(value)) or GGUFValueType.get_type(value))
