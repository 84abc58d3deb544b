"""What a model is used for: generate, embed or rerank."""

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.models.heads.by_name import is_qwen3_reranker
from weightmill.models.reading.family import Family
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.modules import modules_of

_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def task_of(family: Family, checkpoint: Checkpoint, asked: str | None) -> str:
    """`asked` is the setting."""
    tasks = family.tasks
    offer = f"The tasks of the {family.title} family are: {', '.join(tasks)}."
    if asked is not None:
        if asked not in tasks:
            raise WeightmillError(f"task={asked} is not for {checkpoint.label}. {offer}")
        return asked
    task, evidence = _detected(checkpoint) or (tasks[0], "")
    if task not in tasks:
        raise WrongTarget(
            f"{checkpoint.label} is made to {task}, as {evidence} says. {offer} Set task to one "
            "of them to convert it for that all the same."
        )
    if task == "generate" and "rerank" in tasks and "rerank" in checkpoint.folder.name.lower():
        # A folder's name never changes the bytes.
        warn(f"{checkpoint.label} is converted to generate text. For a reranker, set task=rerank.")
    return task


def _detected(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """The task, and what says so."""
    kinds = {module.kind for module in modules_of(checkpoint)}
    classes = checkpoint.config.get("architectures")
    saved_as = str(classes[0]) if isinstance(classes, list) and classes else ""
    if kinds & {"Pooling", "LogitScore"}:
        return "embed" if "Pooling" in kinds else "rerank", "its modules.json"
    if saved_as.endswith("ForSequenceClassification"):
        return "rerank", f"its class {saved_as}"
    if saved_as.endswith(_OTHER_HEADS):
        return "label tokens or choose answers", f"its class {saved_as}"
    if is_qwen3_reranker(checkpoint):
        return "rerank", "its name or card"
    is_bare = saved_as.endswith("Model") and checkpoint.config.get("tie_word_embeddings") is False
    if is_bare and not any("lm_head." in name for name in checkpoint.tensors):
        return "embed", "its lack of a head"
    return None
