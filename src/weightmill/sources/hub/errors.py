"""Saying which way a request to the hub failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.suggestions import similar_path

_LOG_IN = 'log in with "hf auth login" or set HF_TOKEN'


class Unreachable(WeightmillError):
    """The hub gave no answer about the model."""


@contextmanager
def explaining(repo: str, revision: str, filename: str | None = None) -> Iterator[None]:
    """Turn the failure of a request, for the model or for one of its files, into a refusal."""
    try:
        yield
    except WeightmillError:
        raise
    except Exception as error:  # huggingface_hub lets through those of each transport that it uses
        raise _explain(error, repo, revision, filename) from None


def _explain(error: BaseException, repo: str, revision: str, filename: str | None) -> Exception:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    folder_meant = "" if filename else similar_path(Path(repo))

    if isinstance(error, errors.GatedRepoError):
        return WeightmillError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return WeightmillError(
            f"{repo} has no revision {revision}. Set revision to a branch, a tag or a commit; if "
            f'a pinned commit is gone, run "weightmill refresh {repo}".'
        )
    if isinstance(error, errors.RemoteEntryNotFoundError) or (status == 404 and filename):
        return WeightmillError(
            f"{filename} is missing from {repo} at commit {revision}. Set revision to a commit "
            "whose upload is complete."
        )
    if status in (401, 403, 404) and folder_meant:
        return WeightmillError(
            f"There is no folder {repo}, and the hub offers no model of that name.{folder_meant}"
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return WeightmillError(
            f"{repo} is unknown: the hub has no such model, and there is no such folder in "
            f"{Path.cwd()}. Check the spelling. If the model is private, {_LOG_IN}."
        )
    if status in (401, 403):
        return WeightmillError(
            f"The hub denies access to {repo} (HTTP {status}), and there is no such folder. Check "
            f"the spelling, and {_LOG_IN} with a token that may read it."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return WeightmillError(
            f"{filename or repo} cannot be downloaded: {error}. Make room in the hub's cache, or "
            "set HF_HUB_CACHE to a folder that can hold it."
        )

    if isinstance(error, errors.OfflineModeIsEnabled):
        reason, remedy = "HF_HUB_OFFLINE is set", "Unset it"
    else:
        reason = f"HTTP {status}" if status else " ".join(str(error).split())[:200]
        remedy = "Check the network and HF_ENDPOINT"
    if filename:
        return Unreachable(
            f"The download of {filename} from {repo} failed: the hub is unreachable ({reason}). "
            f"{remedy}, and run again; finished files are kept."
        )
    return Unreachable(
        f"There is no folder {repo}, and the hub is unreachable ({reason}). {remedy}, or name a "
        f"folder that holds the model.{folder_meant}"
    )
