"""output/mlx: its tensors and its config are held to the source, and mlx-lm runs it."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from weightmill.dtypes import FLOATS, Array
from weightmill.errors import WeightmillError
from weightmill.formats.contents import Weight
from weightmill.formats.mlx.model import MlxModel, mlx_model
from weightmill.formats.mlx.read import is_mlx, scheme_of, unpacked
from weightmill.formats.mlx.write import FLOAT_BITS, carried_files, written_tokenizer
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.names import CONFIG, is_tokenizer_file
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.tensors.kernels.affine import BITS, GROUP_SIZES
from weightmill.tensors.recipes.affine import Packed
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.behaviour import Prompt, Subject, check_behaviour
from weightmill.verification.bounds import Tolerance, loosened, tolerance
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.fields import field_faults, flattened
from weightmill.verification.folders import check_sums, files_in
from weightmill.verification.logits import LIMITS
from weightmill.verification.prompts import MOST_TOKENS, PROMPTS
from weightmill.verification.reference import summary
from weightmill.verification.rounding import Quantised
from weightmill.verification.shards import (
    HARMLESS,
    copy_faults,
    index_faults,
    licence_faults,
    read_shards,
)
from weightmill.verification.source import Rederived
from weightmill.verification.tensors import check_tensors
from weightmill.verification.tokens import check_vocabulary

# The tensors are held to the quantisation's keys. mlx_lm.convert keeps auto_map, and may cast.
ELSEWHERE = r"(.*\.)?(quantization(_config)?|auto_map)(\..*)?|(.*\.)?(torch_)?dtype"


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if not is_mlx(path):
        return None
    scheme = scheme_of(read_json(path / CONFIG), "")
    if scheme.get("mode") == "mxfp4":  # such a config lists every other module
        scheme = scheme_of({"quantization": scheme}, "model.embed_tokens")
    bits, group_size = scheme.get("bits"), scheme.get("group_size")
    if scheme.get("mode", "affine") != "affine" or bits not in BITS:
        return Recognised("mlx", {"mlx_bits": FLOAT_BITS})
    known = {"mlx_group_size": group_size} if group_size in GROUP_SIZES else {}
    return Recognised("mlx", {"mlx_bits": bits, **known})


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    source, model = sources.source, mlx_model(sources)
    shards = cache(partial(read_shards, path))
    weights = cache(lambda: unpacked(shards().tensors, read_json(path / CONFIG)))

    def tensors() -> Finding:
        expected = {name: parameter.whole() for name, parameter in model.parameters.items()}
        return check_tensors(expected, weights(), allowance=partial(_allowance, sources))

    return {
        "checksums": lambda: check_sums(path),
        "indexes": lambda: Finding([*index_faults(path, shards()), *licence_faults(path, sources)]),
        "configuration": lambda: _check_config(path, sources, model, weights(), settings),
        "vocabulary": lambda: _check_tokenizer(path, source, model, sources.foreign),
        "tensors": tensors,
        "logits": lambda: _check_logits(path, sources, model, weights()),
    }


def _check_config(
    path: Path,
    sources: Rederived,
    model: MlxModel,
    weights: Mapping[str, Weight],
    settings: Settings,
) -> Finding:
    found, source, foreign = read_json(path / CONFIG), sources.source, sources.foreign
    wanted, held = flattened(model.config), flattened(found)
    # mlx_lm.convert adds none of our keys. The logits show whether its folder needed them.
    known = {**held, **flattened(source.config)}
    lacking = [key for key in wanted if foreign and key not in known]
    harmless = "|".join([HARMLESS, ELSEWHERE, *map(re.escape, lacking)])
    faults = [
        *field_faults(f"in {CONFIG},", model.config, found, harmless),
        *_packing_faults(found, model, weights, None if foreign else settings),
    ]
    notes = [f"{CONFIG} leaves {', '.join(lacking)} to mlx-lm's defaults"] if lacking else []
    return Finding(faults, {"fields": len(wanted)}, notes)


def _packing_faults(
    config: Mapping[str, Any],
    model: MlxModel,
    weights: Mapping[str, Weight],
    settings: Settings | None,
) -> Iterator[str]:
    """The config must name each matrix's bits, and in our own folder so must the settings."""
    for name, weight in weights.items():
        bits = weight.values.bits if isinstance(weight.values, Packed) else FLOAT_BITS
        declared = scheme_of(config, name.removesuffix(".weight")).get("bits")
        if bits not in (FLOAT_BITS, declared):
            yield f"{name} has {bits} bits, and {CONFIG} says {declared}"
        parameter = model.parameters.get(name)
        if settings and parameter:
            is_packed = parameter.is_quantisable and settings.mlx_bits != FLOAT_BITS
            is_packed = is_packed and parameter.shape[-1] % settings.mlx_group_size == 0
            asked = (
                (8 if parameter.has_eight_bits else settings.mlx_bits) if is_packed else FLOAT_BITS
            )
            if bits != asked:
                yield f"{name} is {weight.encoding}, although mlx_bits is {settings.mlx_bits}"


def _check_tokenizer(path: Path, source: Checkpoint, model: MlxModel, foreign: bool) -> Finding:
    """We copy its files. mlx_lm.convert saves them anew, so they are held to what they mean."""
    originals = carried_files(source)
    if not foreign:
        faults = list(copy_faults(path, originals))
        written = written_tokenizer(source, model)
        for name, content in written.items():
            if not (path / name).is_file() or (path / name).read_bytes() != content:
                faults.append(f"{name} is not what the source's tokenizer gives")
        return Finding(faults, {"tokens": _rows(model), "files": len(originals) + len(written)})
    files = {name: path / name for name in files_in(path) if is_tokenizer_file(name)}
    try:
        true = read_vocabulary(source, _rows(model))
    except WeightmillError as error:
        raise NotRun(f"the source's tokenizer cannot be read: {error}") from None
    held = Checkpoint(str(path), path, source.config, {}, {}, files, ())
    found = read_vocabulary(held, _rows(model))
    finding = check_vocabulary(token_bytes(true), token_bytes(found))
    first, second = Codec(true), Codec(found)
    faults = [
        f"prompt '{name}' gets other ids than from the source's tokenizer"
        for name, text in PROMPTS.items()
        if first.encode(text) != second.encode(text)
    ]
    if true.chat_templates != found.chat_templates:
        faults.append("the chat template differs from the source's")
    return Finding([*finding.faults, *faults], finding.figures)


def _rows(model: MlxModel) -> int:
    rows: int = text_config(model.config)["vocab_size"]
    return rows


def _subject(source: Checkpoint, model: MlxModel) -> Subject:
    try:
        vocabulary = read_vocabulary(source, _rows(model))
    except WeightmillError as error:
        raise NotRun(f"the prompts cannot be tokenised: {error}") from None
    if not model.reach:
        raise NotRun("mlx-lm computes this model as transformers does only on long texts")
    weights = sum(math.prod(each.shape) for each in model.parameters.values())
    routed = any(re.search(r"switch_|\.experts\.", name) for name in model.parameters)
    context = min(model.reach, MOST_TOKENS)
    return Subject(Codec(vocabulary).encode, _rows(model), context, weights, routed)


def _allowance(sources: Rederived, true: Tensor, weight: Weight) -> Tolerance | Quantised:
    return loosened(tolerance(true, weight), sources.merging_error)


def _check_logits(
    path: Path, sources: Rederived, model: MlxModel, weights: Mapping[str, Weight]
) -> Finding:
    if not find_spec("mlx_lm"):
        raise NotRun("mlx-lm is not installed. Install it with: pip install 'mlx[cpu]' mlx-lm")
    originals = {
        name: original
        for name, weight in weights.items()
        if name in model.parameters
        and (original := model.parameters[name].whole()).dtype in FLOATS
        and (original.dtype != weight.values.dtype or isinstance(weight.values, Packed))
    }
    unrounded = partial(_logits, path, originals) if originals else None
    subject, own = _subject(sources.source, model), partial(_logits, path, {})
    # No finer than f16, because mlx-lm's GELU is not always of transformers' kind.
    return check_behaviour(sources, subject, LIMITS["f16"], "mlx-lm", own, unrounded)


def _logits(
    path: Path, originals: Mapping[str, Tensor], prompts: Mapping[str, Prompt]
) -> list[Array]:
    """In float32, with the matrices widened by MLX: its quantised products are slow on a CPU."""
    import mlx.core as mx
    from mlx.utils import tree_unflatten
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.models.mla import MultiLinear
    from mlx_lm.utils import dequantize_model, load_model

    try:
        mx.disable_compile()  # which needs a C++ compiler on Linux
        model, _ = load_model(path, lazy=True, trust_remote_code=False)
        model.set_dtype(mx.float32)
        model = dequantize_model(model)
        model.set_dtype(mx.float32)  # MXFP4 widens to BF16
        for name, tensor in originals.items():
            if name.endswith((".embed_q.weight", ".unembed_out.weight")):  # still quantised
                plain = name.removesuffix(".weight"), MultiLinear(1, 1, 1)
                model.update_modules(tree_unflatten([plain]))
            model.load_weights([(name, mx.array(tensor.load().astype(np.float32)))], strict=False)
        # Some models share keys and values between layers only through the cache.
        given = (mx.array([prompt.ids]) for prompt in prompts.values())
        return [np.array(model(ids, cache=make_prompt_cache(model))[0]) for ids in given]
    except Exception as error:  # transformers has just run the source, so the output is at fault
        raise WeightmillError(f"mlx-lm cannot run it: {summary(error)}") from None
