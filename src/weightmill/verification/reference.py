"""What the source computes, and whether this machine can find out."""

import gc
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module

from weightmill.dtypes import Array
from weightmill.errors import needs_verify_extra
from weightmill.formats.inputs import Sources
from weightmill.models.reading.registry import NATIVE
from weightmill.verification.checks import NotRun
from weightmill.verification.memory import at_hand

LIBRARY_BYTES = 700 << 20  # torch and transformers, imported
# The float32 model, and the source's own values while transformers converts them.
BYTES_PER_WEIGHT = 7


def require_torch(purpose: str) -> None:
    # PEFT imports it, and it then complains of fast kernels that nothing here uses.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    try:
        import_module("torch")
        import_module("transformers")
    except ImportError:
        raise NotRun(str(needs_verify_extra(purpose))) from None


def require_program(program: str, package: str) -> None:
    if shutil.which(program) is None:
        raise NotRun(f"{program} is not on PATH. Install {package}.")


def require_memory(weights: int, logits: int, allowed: int | None) -> None:
    """The reference and the output run one after the other, so the larger need counts."""
    needed = LIBRARY_BYTES + BYTES_PER_WEIGHT * weights + 8 * logits
    if needed > at_hand(allowed):
        limit = "is free" if allowed is None else "verify_memory allows"
        raise NotRun(
            f"this model takes about {needed / 2**30:.1f} GiB to run, more than {limit}, "
            "so it gets the tensor check alone. Verify it on a larger machine, or raise "
            "verify_memory."
        )


@contextmanager
def attempting(failure: str) -> Iterator[None]:
    """A library's failure on the source is no fault of the output."""
    try:
        yield
    except NotRun:
        raise
    except Exception as error:
        raise NotRun(f"{failure}: {summary(error)}") from None


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def reference_logits(
    sources: Sources, prompts: Mapping[str, Sequence[int]]
) -> tuple[str, list[Array]]:
    """What computed them, and the source's logits for each prompt."""
    name, logits = _compute(sources, list(prompts.values()))
    gc.collect()  # the model's modules refer to each other, and the output needs their memory
    return name, logits


def _compute(sources: Sources, prompts: list[Sequence[int]]) -> tuple[str, list[Array]]:
    checkpoint = sources.source
    if checkpoint.pap is not None:
        from weightmill.runtime.decoder import Runner

        runner, logits = Runner(sources.decoder()), []
        for ids in prompts:
            runner.reset()
            logits.append(runner.feed(ids))
        return "weightmill's runner on the source .pap", logits

    require_torch("The reference")
    from weightmill.verification import native, torch_models

    if checkpoint.config.get("model_type") == NATIVE:
        with attempting("torch cannot run the source"), torch_models.quietly():
            weights = native.float_weights(torch_models.state_dict(sources.weights(checkpoint)))
            return "torch", [native.logits(checkpoint.config, weights, ids) for ids in prompts]
    with attempting("transformers cannot run the source"), torch_models.quietly():
        name, model = torch_models.source_model(sources)
        return name, [torch_models.logits(model, ids) for ids in prompts]
