"""What a release is measured on, or why it is not."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightmill.errors import WeightmillError, warn
from weightmill.formats.inputs import Sources
from weightmill.formats.statistics import read_statistics
from weightmill.gguf_types import is_fitted
from weightmill.measuring import can_run, runs_here
from weightmill.release.controls import controls_in
from weightmill.release.devices import PROGRAM, check_device
from weightmill.release.quality import BUILT_IN, MOST_CHARACTERS, Trial, check_length
from weightmill.runtime import llama_cpp
from weightmill.settings import NO_EVALUATION, Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.texts import Chat, model_text, records
from weightmill.store.digests import digest_of_file

_REMEDY = "Install llama.cpp, or add --sdm conda to take it from envs/."


def why_unmeasured(settings: Settings, task: str, obstacle: str | None) -> str | None:
    """For the card. `obstacle` is why llama.cpp cannot measure this kind of model."""
    if settings.evaluation == NO_EVALUATION:
        reason, said = "the publisher left it out", "evaluation=none leaves them out."
    elif obstacle:
        reason, said = obstacle, f"{obstacle}."
    elif not can_run(PROGRAM):
        reason = "llama.cpp was not installed where the files were built"
        said = f"{PROGRAM} is not on PATH. {_REMEDY}"
    elif settings.max_kl is not None and task != "generate":
        raise WeightmillError(
            f"max_kl limits the divergence of a model's next token, and this model's task is "
            f"{task}. Leave max_kl out."
        )
    else:
        return None
    if settings.max_kl is not None:
        raise WeightmillError(f"max_kl needs the quality figures, and {said}")
    if settings.evaluation != NO_EVALUATION:
        warn(f"The release's quality is not measured, because {said}")
    return reason


def trial_of(
    sources: Sources, task: str, context: int, chat: Chat, fields: Mapping[str, Any]
) -> Trial:
    settings, path = sources.settings, BUILT_IN
    if settings.evaluation is not None:
        path = Path(settings.evaluation)
        if not path.is_file():
            raise WeightmillError(f"evaluation={path} is not a file. It names a text, or is none.")
        watched = Checkpoint(str(path), path.parent, {}, {}, {}, {"text": path}, (path,))
        sources.opened["evaluation"] = watched
    if not any(map(is_fitted, settings.quants)):  # or it may be meant for the statistics alone
        check_device(settings.device)
    text = model_text(path, "evaluation", chat)[:MOST_CHARACTERS]
    controls = controls_in(text, fields) if task == "generate" else ()
    trial = Trial(task, text, controls, context, settings.device)
    check_length(trial)
    return trial


def is_calibration(settings: Settings) -> bool:
    """Whether the files are measured on the text that they were made with."""
    if settings.calibration is None:
        return False
    evaluated, calibrated = Path(settings.evaluation or BUILT_IN), Path(settings.calibration)
    if calibrated.is_dir():
        is_same = read_statistics(calibrated).index.text == digest_of_file(evaluated)
    else:
        is_same = _words(evaluated, "evaluation") == _words(calibrated, "calibration")
    if is_same:
        warn(
            "The evaluation text is the calibration text, so the figures will flatter the files. "
            "Set evaluation to another text."
        )
    return is_same


def is_known(architecture: str) -> bool:
    return runs_here() and llama_cpp.has_graph(architecture)  # envs/ has build 9222


def _words(path: Path, role: str) -> list[list[str]]:
    return [str(record.content).split() for record in records(path, role)]
