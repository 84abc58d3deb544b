"""Finding each canonical tensor in a checkpoint, by its family's table of names."""

from dataclasses import replace

from weightmill.models.decoder.anatomy import slots
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.family import spellings_of
from weightmill.models.reading.tying import is_tied
from weightmill.models.reading.weights import Weights
from weightmill.tensors.recipes.tensor import Tensor


def gather(
    config: DecoderConfig, saved: Weights, *, needs_head: bool = True
) -> tuple[DecoderConfig, dict[str, Tensor]]:
    """The tensors, and the config with `tied` as they show it to be."""
    table = {role: spellings_of(saved.family.names, role) for role in saved.family.names}
    embedding, head = (f"{table[role][0].module}.weight" for role in ("wte", "lm_head"))
    if config.tied:
        config = replace(config, tied=is_tied(saved, embedding, head))
    elif not needs_head and not saved.has(head):
        config = replace(config, tied=True)
    keys = config.n_kv_head * config.head_dim
    tensors = {
        slot.name: saved.cut(
            ((s, s.module.format(layer=slot.layer, expert=slot.expert)) for s in table[slot.role]),
            slot.shape,
            ending=".bias" if slot.bias else ".weight",
            expert=slot.expert or 0,
            experts=config.experts.count if config.experts else 1,
            qkv=(config.n_head * config.head_dim, keys, keys),
        )
        for slot in slots(config)
    }
    return config, tensors
