"""Checkpoints whose weights are still spread over the ranks of a distributed run."""

import re
from collections.abc import Collection, Mapping

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError
from weightmill.tensors.recipes.tensor import Tensor

ZERO = "python zero_to_fp32.py CHECKPOINT GATHERED"
FSDP = "accelerate merge-weights CHECKPOINT/pytorch_model_fsdp_0 GATHERED"
THEN = "Then copy config.json and the tokenizer's files into GATHERED, and use that as the source."
GATHER = (
    f'Gather them from the trainer\'s own checkpoint, with "{ZERO}" for ZeRO-3 or "{FSDP}" for '
    f"FSDP. {THEN}"
)

# The files of each kind of run, and the command that gathers them.
_RUNS = (
    (r"zero_to_fp32\.py|global_step\d+|.*zero_pp_rank_\d+.*", "DeepSpeed ZeRO-3", ZERO),
    (r"pytorch_model_fsdp_\d+|pytorch_model_fsdp(_\d+)?_rank\d+\.bin", "FSDP", FSDP),
    (r".*\.distcp", "FSDP", "accelerate merge-weights CHECKPOINT GATHERED"),
    (
        r"model_world_size_\d+_rank_\d+\.pt",
        "FSDP",
        "python -m verl.model_merger merge --backend fsdp --local_dir CHECKPOINT "
        "--target_dir GATHERED",
    ),
)
_MATRIX = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|lm_head)\.weight")


def refuse_ranks(names: Collection[str], label: str) -> None:
    """For the files of a folder that has no whole model."""
    for pattern, run, command in _RUNS:
        if found := sorted(name for name in names if re.fullmatch(pattern, name.split("/")[0])):
            raise WeightmillError(
                f"{label} is a checkpoint of {run} (it has {found[0]}), whose weights were never "
                f'gathered. Gather them with "{command}". {THEN}'
            )


def refuse_fragments(tensors: Mapping[str, Tensor], label: str) -> None:
    """One rank holds a flat piece of each parameter, or nothing of it."""
    flat = {name: tensor for name, tensor in tensors.items() if len(tensor.shape) == 1}
    projections = [name for name in flat if name.endswith("_proj.weight")]
    for name, tensor in flat.items():
        is_piece = _MATRIX.fullmatch(name) or (name.endswith(".weight") and not tensor.size)
        is_piece = is_piece or name in projections[1:2]  # one alone is some other fault
        if (is_piece and tensor.dtype in FLOATS) or name.endswith("flat_param"):
            raise WeightmillError(
                f"{name} of {label} has the shape {list(tensor.shape)}: it was saved while "
                f"DeepSpeed ZeRO-3 or FSDP had the weights spread over its ranks. {GATHER}"
            )
