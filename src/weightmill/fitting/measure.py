"""The whole measurement, which goes on from what a killed one left."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from safetensors.torch import save_file

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.fitting.layers import Layer, Wanted
from weightmill.fitting.network import ENDS, Network
from weightmill.fitting.rounds import Round, read_sums, rounds_done, split_rounds, sums_path
from weightmill.formats.gguf.mixes import EMBEDDINGS, OUTPUT
from weightmill.formats.gguf.model import Placed
from weightmill.formats.statistics import Entries, file_of, layer_of
from weightmill.measuring import Job
from weightmill.store.atomic import replacing, write_bytes
from weightmill.tensors.recipes.tensor import Tensor


def measure(
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    tensors: Sequence[Placed],
    chunks: Array,
    job: Job,
) -> Entries:
    """Write each layer's factors into the job's folder. `chunks` has a row of ids for each text."""
    torch.set_num_threads(job.threads)
    transformers.utils.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            network = Network(config, weights, job.settings.device)
            return _measure(network, tensors, torch.tensor(chunks, dtype=torch.long), job)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise WeightmillError(
            f"transformers {transformers.__version__} cannot run this model for its statistics: "
            f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        ) from error


def _measure(
    network: Network, tensors: Sequence[Placed], chunks: torch.Tensor, job: Job
) -> Entries:
    rounds = split_rounds(chunks, network.device)
    sizes = {number: network.nbytes(number) for number in network.numbers}
    # Rounds differ with the device, and a job may go on on another.
    folder = job.scratch / f"{len(rounds)}-rounds"
    folder.mkdir(exist_ok=True)
    done = rounds_done(folder)
    bar = job.progress(sum(sizes.values()) * (2 * (len(rounds) - done) + 1))
    for number in range(done, len(rounds)):
        round_ = Round(network, folder, number, len(rounds), lambda n: bar.advance(sizes[n]))
        round_.run(rounds[number])
    entries: Entries = {}
    for number in network.numbers:
        record = folder / f"entries{number}.json"
        if not record.exists():
            own = [each for each in _wanted(tensors) if layer_of(each.tensor.name) == number]
            found = _finish(network, folder, number, own, chunks.numel(), job.folder)
            write_bytes(record, json.dumps(msgspec.to_builtins(found)).encode())
        if number != ENDS:  # whose sums count the rounds
            sums_path(folder, number).unlink(missing_ok=True)
        entries |= msgspec.json.decode(record.read_bytes(), type=Entries)
        bar.advance(sizes[number])
    return entries


def _wanted(tensors: Sequence[Placed]) -> list[Wanted]:
    head = OUTPUT if any(tensor.name == OUTPUT for tensor in tensors) else EMBEDDINGS[0]
    return [
        Wanted(
            tensor, tensor.name == head or tensor.name not in EMBEDDINGS, tensor.name in EMBEDDINGS
        )
        for tensor in tensors
    ]


def _finish(
    network: Network, folder: Path, number: int, wanted: Sequence[Wanted], tokens: int, output: Path
) -> Entries:
    layer = Layer(network.read(number), read_sums(folder, number, network.device), tokens)
    entries = {each.tensor.name: entry for each in wanted if (entry := layer.entry(each))}
    if entries:
        with replacing(output / file_of(number)) as path:
            save_file(layer.arrays, path)
    return entries
