"""adapter.gguf, whoever made it, judged by llama.cpp on the unquantised base against PEFT."""

import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.adapter import KIND, adapter_model
from weightmill.formats.gguf.header import read_header
from weightmill.formats.gguf.mapping import gguf_model
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.source import read_pieces
from weightmill.runtime import llama_cpp
from weightmill.settings import Settings
from weightmill.sources.hub.client import download
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.verification.behaviour import Prompt, Subject, check_behaviour
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.fields import ABSENT, departure, same
from weightmill.verification.folders import starts_with
from weightmill.verification.gguf import model as models
from weightmill.verification.gguf.running import PACKAGE, RUNTIME, task_of
from weightmill.verification.gguf.tensors import COMPUTED, check_placed, weights_of
from weightmill.verification.gguf.unquantised import fields_in, unquantised
from weightmill.verification.logits import LIMITS, WIDER
from weightmill.verification.prompts import MOST_TOKENS
from weightmill.verification.reference import attempting, require_memory, require_program
from weightmill.verification.source import Rederived
from weightmill.verification.tokens import departure as other_ids


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if (
        not starts_with(path, b"GGUF")
        or str(read_header(path).fields.get(Keys.General.TYPE)) != KIND
    ):
        return None
    found = models.recognise(path, settings)
    return found and found._replace(target="adapter.gguf")


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    model, pieces = adapter_model(sources, settings), cache(partial(read_pieces, path))

    def tensors() -> Finding:
        weights = weights_of(pieces())
        return check_placed(model, weights, weighted=False, computed=COMPUTED)

    def configuration() -> Finding:
        found, expected = pieces()[path].fields, _fields(model)
        keys = {**expected, **{key: None for key in found if key.startswith("adapter.alora.")}}
        faults = [
            departure(key, true, found.get(key, ABSENT))
            for key in keys
            if not same(true := expected[key].value if key in expected else ABSENT, found.get(key))
        ]
        return Finding(faults, {"fields": len(expected)})

    def logits() -> Finding:
        try:
            return _check_logits(path, model, sources, settings)
        except llama_cpp.Unknown as unknown:
            raise NotRun(f"{unknown} Put a newer llama.cpp on PATH.") from None

    return {"tensors": tensors, "configuration": configuration, "logits": logits}


def _check_logits(path: Path, model: GgufModel, sources: Rederived, settings: Settings) -> Finding:
    require_program(llama_cpp.EVALUATE, PACKAGE)
    files = sources.base_files
    place = {"source": str(files.folder)}
    if files.hub:
        place = {"source": files.hub.repo, "revision": files.hub.commit}
    alone = Rederived(replace(settings, adapter=None, **place))  # type: ignore[arg-type]
    with attempting("the base cannot be run"), redirect_stderr(io.StringIO()):
        base = gguf_model(alone, alone.settings)
        require_memory(base.weight_count, 0, settings.verify_memory)
        if files.hub:
            download(files.hub, list(alone.source.remote.values()))
    fields = _fields(base)
    values, prefix = {key: field.value for key, field in fields.items()}, f"{base.architecture}."
    if task_of(values)[0] != "logits":
        raise NotRun("an adapter is run only with a model that generates text")
    rows = len(values[Keys.Tokenizer.LIST])
    subject = Subject(
        Codec(read_vocabulary(alone.source, rows)).encode,
        tokens=rows,
        context=values.get(f"{prefix}context_length") or MOST_TOKENS,
        weights=base.weight_count,
        routed=bool(values.get(f"{prefix}expert_count")),
    )
    limits = WIDER if values.get(f"{prefix}rope.scaling.yarn_truncate") is False else LIMITS["f16"]
    with ExitStack() as stack:
        base_file = stack.enter_context(unquantised(fields, base))

        def evaluate(lora: Path, prompts: Mapping[str, Prompt]) -> Iterator[Array]:
            for name, prompt in prompts.items():
                ids, logits = llama_cpp.evaluate(base_file, prompt.text, lora=lora)
                if ids != prompt.ids:
                    raise WeightmillError(other_ids(name, prompt.ids, ids))
                yield logits

        exact = None
        if not {info.encoding for info in read_header(path).tensors} <= {"f32", "f16"}:
            exact = partial(evaluate, stack.enter_context(unquantised(fields_in(path), model)))
        return check_behaviour(sources, subject, limits, RUNTIME, partial(evaluate, path), exact)


def _fields(model: GgufModel) -> dict[str, GGUFValue]:
    names = {Keys.General.ARCHITECTURE: model.architecture, Keys.General.TYPE: model.kind}
    typed = {key: GGUFValue(name, GGUFValueType.STRING) for key, name in names.items()}
    return {**typed, **model.fields, **model.tokenizer}
