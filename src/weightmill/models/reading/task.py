"""What a model is used for: generate, embed or rerank."""

from typing import Any

from weightmill.errors import WeightmillError
from weightmill.models.reading.family import Family
from weightmill.sources.checkpoints.checkpoint import Checkpoint


def task_of(family: Family[Any], checkpoint: Checkpoint, asked: str | None) -> str:
    """`asked` is the setting."""
    task = asked or family.tasks[0]
    if task not in family.tasks:
        raise WeightmillError(
            f"task={task} is not for {checkpoint.label}. The tasks of the {family.title} family "
            f"are: {', '.join(family.tasks)}."
        )
    return task
