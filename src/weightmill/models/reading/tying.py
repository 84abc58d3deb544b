"""A head that is tied to the embedding, which checkpoints save once under either name, or twice."""

from dataclasses import replace

from weightmill.models.reading.weights import Weights
from weightmill.sources.hub.headers import ends_differ
from weightmill.tensors.recipes.equality import SameValues, same_values


def is_tied(saved: Weights, embedding_name: str, head_name: str) -> bool:
    """For a config that says tied. If it is, only the embedding is left to take."""
    embedding, head = saved.peek(embedding_name), saved.peek(head_name)
    if head is None:
        return True
    if embedding is None:
        saved.alias(embedding_name, head_name)
        return True
    checkpoint = saved.checkpoint
    if vars(replace(head, name=embedding.name)) != vars(embedding):
        # An adapter that changes either of them unties them, as a merge in PEFT does.
        as_saved = all(checkpoint.tensors.get(each.name) is each for each in (embedding, head))
        if not as_saved or head.shape != embedding.shape:
            return False
        if checkpoint.remote:
            if ends_differ(checkpoint, embedding, head):
                return False
            # The layout is wanted before the download. Plan for what the config says, and check it.
            saved.checks.append(SameValues(embedding, head))
        elif not same_values(embedding, head):
            return False  # as in transformers
    saved.ignore(head_name)
    return True
