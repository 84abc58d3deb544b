"""Statistics of tiny models, measured in this process."""

import numpy as np
from models import TEXT
from support import settings_for

from weightmill.fitting import calibration
from weightmill.formats.inputs import Sources
from weightmill.formats.statistics import read_statistics
from weightmill.measuring import Job
from weightmill.progress import Progress


def shuffled_text(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(TEXT.split(), words))


def step_and_job(folder, source, words=200, **given):
    for name in ("statistics", "scratch"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "text").write_text(shuffled_text(words))
    settings = settings_for(folder, source=source, calibration=folder / "text", **given)
    step = calibration.step(Sources(settings), settings, settings.calibration)
    results, scratch = folder / "statistics", folder / "scratch"
    return step, Job(results, scratch, 1, settings, "", None, lambda total: Progress("", total))


def calibrated(folder, source, **given):
    step, job = step_and_job(folder, source, **given)
    step.run(job)
    return read_statistics(job.folder)
