"""Asking the hub again after a passing fault, and saying which way a request failed."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from json import JSONDecodeError
from pathlib import Path
from typing import TypeVar

from weightmill.errors import WeightmillError, warn
from weightmill.sources.checkpoints.suggestions import similar_path

PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds before each further attempt, unless the hub asks for more
LONGEST_PAUSE = 330  # the hub counts requests in windows of five minutes

_LOG_IN = 'log in with "hf auth login" or set HF_TOKEN'

Answer = TypeVar("Answer")


class Unreachable(WeightmillError):
    """The hub gave no answer about the model."""

    is_answering = False  # it answers, but with an error or with nonsense


class BadReply(Exception):
    """An answer that cannot be right, which counts as a passing fault."""


def requesting(
    request: Callable[[], Answer], repo: str, revision: str, filename: str | None = None
) -> Answer:
    """Make a request for the model or for one of its files. Its last failure becomes a refusal."""
    from huggingface_hub import errors

    pauses = iter(PAUSES)
    while True:
        try:
            return request()
        except WeightmillError:
            raise
        except Exception as raised:  # huggingface_hub lets through those of each transport
            error: BaseException = raised
        if type(error) in (errors.LocalEntryNotFoundError, ValueError) and error.__cause__:
            error = error.__cause__
        reply = error.response if isinstance(error, errors.HfHubHTTPError) else None
        status = None if reply is None else reply.status_code
        refusal = _explain(error, status, repo, revision, filename)
        if not isinstance(refusal, Unreachable) or isinstance(error, errors.OfflineModeIsEnabled):
            raise refusal
        refusal.is_answering = reply is not None or isinstance(error, BadReply | JSONDecodeError)
        pause = next(pauses, None)
        if pause is None or (status and status < 500 and status not in (408, 429)):
            raise refusal
        asked = 0.0 if reply is None else _pause_asked(reply.headers)
        if asked > LONGEST_PAUSE:
            refusal.args = (f"{refusal} The hub asks us to wait {asked:.0f} s.",)
            raise refusal
        if asked > PAUSES[-1]:
            warn(f"The hub is busy (HTTP {status}). Waiting {asked:.0f} s, as it asks.")
        time.sleep(max(pause, asked))


def _pause_asked(headers: Mapping[str, str]) -> float:
    """Retry-After holds seconds or a date. The hub's own RateLimit says when its window ends."""
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", after):
        return float(after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    window = re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("RateLimit", ""))
    return float(window[1]) if window else 0.0


def _explain(
    error: BaseException, status: int | None, repo: str, revision: str, filename: str | None
) -> WeightmillError:
    from huggingface_hub import errors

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
        remedy = "Wait a while" if status == 429 else "Check the network and HF_ENDPOINT"
    if filename:
        return Unreachable(
            f"The download of {filename} from {repo} failed: the hub is unreachable ({reason}). "
            f"{remedy}, and run again; finished files are kept."
        )
    return Unreachable(
        f"There is no folder {repo}, and the hub is unreachable ({reason}). {remedy}, or name a "
        f"folder that holds the model.{folder_meant}"
    )
