"""The losses that a format has for this source, which a build refuses unless they are accepted."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from weightmill.verification.checks import Check

# The checks that run the model, whose results any loss may change.
RUNNING = ("logits", "embeddings", "scores", "generation", "transcript", "picture", "ollama")
OF_TOKENS = {"tokenization": ("token_ids",), "stop_tokens": ("vocabulary", "ollama")}


def with_losses(
    checks: Sequence[Check], losses: Mapping[str, str], accept: Collection[str]
) -> list[Check]:
    """A failure that an accepted loss may explain proves nothing, so it counts as not run."""
    accepted = [loss for loss in losses if loss in accept]
    result = [_excused(check, accepted) for check in checks]
    if others := [loss for loss in losses if loss not in accept]:
        reason = (
            f"weightmill builds this output only with accept={','.join(others)}. "
            f"{' '.join(losses[loss] for loss in others)} If that is meant, say so with --accept."
        )
        result.append(Check("losses", "not run", reason, {}))
    return result


def _excused(check: Check, accepted: Sequence[str]) -> Check:
    kind = check.name.rpartition(" ")[2]  # a release's checks begin with their file's type
    causes = [loss for loss in accepted if kind in OF_TOKENS.get(loss, RUNNING)]
    if check.status != "failed" or not causes:
        return check
    reason = f"with accept={','.join(causes)}, the output departs from the source: {check.reason}"
    return replace(check, status="not run", reason=reason)
