"""adapter.gguf: a LoRA, unmerged, for llama.cpp's --lora.

The adapter is merged, lazily, into tensors that only have the shapes that the base's config gives.
The family's table places those as it does for model.gguf, and the factors follow each step.
"""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.formats.gguf.mapping import draft_of
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.gguf.naming import named
from weightmill.formats.gguf.source import is_gguf
from weightmill.formats.gguf.write import layout
from weightmill.formats.inputs import Sources
from weightmill.layout import Layout
from weightmill.models.reading.registry import expected_tensors, family_of
from weightmill.models.reading.traits import with_adapter
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.hub.client import download
from weightmill.sources.lora.config import LoraConfig, read_lora_config
from weightmill.sources.lora.names import BaseNames, bare
from weightmill.sources.lora.tensors import Factors, sort_tensors
from weightmill.sources.tokenizers.declarations import read_declarations
from weightmill.tensors.recipes.factors import (
    NoFactors,
    bands_in_turn,
    factors,
    products_in,
    rank_of,
    within,
)
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import transpose

KIND = "adapter"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# llama.cpp loads factors for any matrix, and its graphs apply only these.
_FEED_FORWARD = r"token_embd|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ffn_gate_inp"
_OTHERS = (
    r"output|(cross_)?attn_(q|k|v|qkv|o|output|gate)|ssm_(in|out|alpha|beta|ba)"
    r"|shortconv\.(in|out)_proj|inp_gate|proj|laurel_[lr]"
)
_LATENT_ATTENTION = re.compile(r".*\.attn_kv(_a_mqa)?\.weight")  # whose graphs apply none of those
_BLOCK = r"((enc\.|dec\.)?blk\.\d+\.)?"


def describe(sources: Sources, settings: Settings) -> Layout:
    return layout(named(adapter_model(sources, settings), settings), settings.dtype)


def adapter_model(sources: Sources, settings: Settings) -> GgufModel:
    if is_gguf(settings.source) or (adapter := sources.adapter) is None:
        raise WrongTarget(
            "adapter.gguf is a LoRA for a model in transformers' form. Name the two with "
            "source=BASE adapter=LORA, or only the LoRA as the source."
        )
    base, lora = sources.base_files, read_lora_config(adapter)
    if not base.config:
        raise WrongTarget(f"adapter.gguf needs the base's config.json, and {base.label} has none.")
    with redirect_stderr(io.StringIO()):  # Those warnings are about the base's own file.
        expected = expected_tensors(base)
        in_base = draft_of(base, expected).tensors
        merged = with_adapter(expected, base.config, _only_factors(adapter, lora, base, expected))
        file = draft_of(base, merged)

    is_latent = any(map(_LATENT_ATTENTION.fullmatch, in_base))
    stems = _FEED_FORWARD if is_latent else f"{_FEED_FORWARD}|{_OTHERS}"
    applied, alpha = re.compile(rf"{_BLOCK}({stems})\.weight"), lora.alpha or 1.0
    unplaced = {product.left for tensor in merged.values() for product in products_in(tensor)}
    tensors: list[Placed] = []
    for tensor in file.tensors.values():
        if not (found := [product for part in tensor.parts for product in products_in(part)]):
            continue
        if tensor.name in (EMBEDDING, HEAD) and HEAD not in in_base and family_of(base)[0].head:
            raise _unheld(adapter, f"adapts {found[0].name}, and the embedding is also the head")
        try:
            if len(tensor.shape) == 1 or not applied.fullmatch(tensor.name):
                raise NoFactors
            tensors += _pair(tensor, alpha)
        except NoFactors:
            cause = f"adapts {found[0].name}, and llama.cpp applies no adapter to {tensor.name}"
            raise _unheld(adapter, cause) from None
        unplaced.difference_update(product.left for product in found)
    if unplaced:
        raise _unheld(adapter, f"has {min(t.name for t in unplaced)}, for which GGUF has no place")
    _warn_of_chat(adapter, base)
    fields = {
        Keys.Adapter.TYPE: GGUFValue("lora", GGUFValueType.STRING),
        Keys.Adapter.LORA_ALPHA: GGUFValue(float(alpha), GGUFValueType.FLOAT32),
    }
    return GgufModel(file.writer.arch, fields, {}, tensors, kind=KIND)


def _pair(tensor: Placed, alpha: float) -> Iterator[Placed]:
    """The file has one alpha, which llama.cpp divides by each pair's rank. B takes up the rest."""
    *stack, rows, cols = tensor.shape
    matrices = []
    for parts in [(part,) for part in tensor.parts] if stack else [tensor.parts]:
        bands, height = bands_in_turn(parts), sum(part.rows for part in parts)
        matrices += [within(bands, first, rows) for first in range(0, height, rows)]
    if not (rank := max(map(rank_of, matrices))):
        return
    b, a = zip(*(factors(each, (rows, cols), rank, alpha / rank) for each in matrices), strict=True)
    if tensor.name == EMBEDDING:  # A has a row for each token.
        a, b = b, (transpose(a[0]),)
    for ending, parts in ((".lora_a", a), (".lora_b", b)):
        shape = (*stack, parts[0].rows, parts[0].cols)
        yield Placed(tensor.name + ending, shape, parts, tensor.always_f32)


def _only_factors(
    adapter: Checkpoint, lora: LoraConfig, base: Checkpoint, expected: Mapping[str, Tensor]
) -> Checkpoint:
    """The adapter without what changes nothing. Anything else that is no factor is refused."""
    parts, names, family = sort_tensors(adapter, lora), BaseNames(expected), family_of(base)[0]
    if parts.tokens:
        raise _unheld(adapter, "holds trained rows of the embedding")
    ends = {bare(f"{name}.weight") for name in (family.embedding, *family.head)}
    adapts_an_end = any(bare(f"{each.module}.weight") in ends for each in parts.factors)
    embedding, idle = expected[names.find(f"{family.embedding}.weight") or ""], set[Tensor]()
    for name, tensor in parts.saved.items():
        # PEFT saves both ends, frozen, with an adapter that has factors for one of them.
        is_trained = any(name.endswith(f"{module}.weight") for module in lora.modules_to_save)
        is_frozen = adapts_an_end and bare(name) in ends and not is_trained
        if not is_frozen or tensor.shape != embedding.shape:
            raise _unheld(adapter, f"holds {name} whole")
        idle.add(tensor)
    for each in parts.factors:
        module = f"{each.module}.weight"
        if names.find(module) or bare(module) in ends or re.search(r"experts|switch_mlp", module):
            continue
        # Training on text alone leaves the factors of a vision tower as they began.
        if not _is_untrained(adapter, each):
            raise WeightmillError(
                f"{adapter.label} adapts {each.module}, which the text model of {base.label} "
                "lacks. Check that this is its base. If it adapts a vision tower, merge it: build "
                "output/model.gguf and output/mmproj.gguf with the same settings."
            )
        idle.update(t for name, t in adapter.tensors.items() if f"{each.module}.lora_" in name)
    return replace(adapter, tensors={n: t for n, t in adapter.tensors.items() if t not in idle})


def _is_untrained(adapter: Checkpoint, pair: Factors) -> bool:
    if adapter.hub and adapter.remote:
        download(adapter.hub, list(adapter.remote.values()))
    return any(not any(chunk.any() for chunk in each.chunks()) for each in (pair.b, pair.a))


def _warn_of_chat(adapter: Checkpoint, base: Checkpoint) -> None:
    ours, theirs = read_declarations(adapter), read_declarations(base)
    has_template = ours.chat_templates and ours.chat_templates != theirs.chat_templates
    if has_template or ours.roles.get("eos") not in (None, theirs.roles.get("eos")):
        warn(
            f"{adapter.label} has another chat template or EOS than its base, and llama.cpp takes "
            "those from the base's file. Build that with chat_template=FILE and eos_token=TOKEN."
        )


def _unheld(adapter: Checkpoint, cause: str) -> WrongTarget:
    return WrongTarget(
        f"{adapter.label} {cause}, so adapter.gguf cannot hold it. Merge it instead: build "
        "output/model.gguf with the same settings."
    )
