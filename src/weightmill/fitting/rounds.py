"""The text through the network and its gradients back, a round of some thousand tokens at a time.

transformers' own `forward` runs, so whatever passes between layers does so here too. Each layer
reads its weights when it is called and drops them, keeps only its input, on disk, and runs again
in the backward pass. Its sums lie on disk as well, with the number of rounds that they hold.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.checkpoint import checkpoint

from weightmill.errors import WeightmillError
from weightmill.fitting.moments import Moments, no_moments
from weightmill.fitting.network import ENDS, Network
from weightmill.fitting.watching import LOOKUP, Use, Watching
from weightmill.store.atomic import replacing
from weightmill.tensors.recipes.fitted import WIDEST_SPAN

# An accelerator would mostly wait for the weights of a short round.
CPU_ROUND_TOKENS, ROUND_TOKENS = 4096, 16384
_LOGITS_AT_ONCE = 1 << 24
_TOKENS_FOR_A_COLUMN = 3  # that an expert must see to have products of its own

Advance = Callable[[int], None]  # takes the number of a layer that has been run


def split_rounds(chunks: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, ...]:
    tokens = CPU_ROUND_TOKENS if device.type == "cpu" else ROUND_TOKENS
    return chunks.tensor_split(min(len(chunks), -(-chunks.numel() // tokens)))


def sums_path(folder: Path, number: int) -> Path:
    return folder / f"sums{number}.safetensors"


def rounds_done(folder: Path, number: int = ENDS) -> int:
    """The ends are saved last."""
    if not sums_path(folder, number).exists():
        return 0
    with safe_open(sums_path(folder, number), "pt") as file:
        return int(file.metadata()["rounds"])


def read_sums(folder: Path, number: int, device: torch.device) -> dict[Use, Moments]:
    found: dict[Use, dict[str, torch.Tensor]] = {}
    if sums_path(folder, number).exists():
        for key, tensor in load_file(sums_path(folder, number), str(device)).items():
            name, way, field = key.split(" ")
            found.setdefault(Use(name, way), {})[field] = tensor
    return {use: Moments(**tensors) for use, tensors in found.items()}


class _Sums:
    """One layer's, in one round."""

    def __init__(self, round_: "Round", number: int) -> None:
        self.round, self.number = round_, number
        self.shapes: dict[Use, torch.Size] = {}
        self.tokens: Counter[Use] = Counter()
        self.moments: dict[Use, Moments] | None = None
        self.is_saved = rounds_done(round_.folder, number) > round_.number

    def expect(self, use: Use, shape: torch.Size, tokens: int) -> None:
        if not self.round.is_returning:
            self.shapes[use] = shape
            self.tokens[use] += tokens

    def observe(self, use: Use, matrix: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        self.round.reach(self)
        if self.is_saved or not len(inputs):
            return
        if self.moments is None:
            self.moments = read_sums(self.round.folder, self.number, inputs.device)
        if use not in self.moments:
            matrices, _, cols = self.shapes[use]
            seen = self.tokens[use] * self.round.total / matrices
            is_pooled = seen < _TOKENS_FOR_A_COLUMN * min(cols, WIDEST_SPAN)
            self.moments[use] = no_moments(self.shapes[use], is_pooled, inputs.device)
        if use.way == LOOKUP:
            self.moments[use].add_lookup(inputs, gradients)
        else:
            self.moments[use].add_product(matrix, inputs, gradients)

    def save(self) -> None:
        if self.moments is not None:
            for moments in self.moments.values():
                require_finite(moments.columns, self.round.network.missing)
            tensors = {
                f"{use.name} {use.way} {field}": tensor
                for use, moments in self.moments.items()
                for field, tensor in moments.named().items()
            }
            with replacing(sums_path(self.round.folder, self.number)) as path:
                save_file(tensors, path, {"rounds": str(self.round.number + 1)})
        self.moments, self.is_saved = None, True


class Round:
    def __init__(
        self, network: Network, folder: Path, number: int, total: int, advance: Advance
    ) -> None:
        self.network, self.folder, self.number, self.total = network, folder, number, total
        self.advance = advance
        self.is_returning = False
        self._sums = {layer: _Sums(self, layer) for layer in network.numbers}
        self._current: _Sums | None = None

    def run(self, ids: torch.Tensor) -> None:
        """Add the round's tokens to the sums of every layer that does not hold them yet."""
        network, ends = self.network, self.network.read(ENDS)
        with ExitStack() as stack:
            stack.enter_context(network.holding(ends))
            for number, layer in enumerate(network.layers):
                stack.enter_context(_forward_of(layer, partial(self._checkpointed, number)))
            watching = Watching(ends, self._sums[ENDS])
            with _saving_on_disk(self.folder), watching:
                output = self._through_body(ids.to(network.device))
            self.advance(ENDS)
            hidden = output.last_hidden_state
            require_finite(hidden, network.missing)
            gradients = self._through_head(output, watching, ids[:1, :1].to(network.device))
            self.is_returning = True
            hidden.backward(gradients)
        self.reach(None)
        self._sums[ENDS].save()
        self.advance(ENDS)

    def reach(self, sums: _Sums | None) -> None:
        """The backward pass has come to these sums, so the layer before is complete."""
        if sums is self._current or sums is self._sums[ENDS]:
            return
        if self._current is not None:
            self._current.save()
        self._current = sums

    def _checkpointed(self, number: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            self.advance(number)
            weights = self.network.read(number)
            with self.network.holding(weights), Watching(weights, self._sums[number]):
                return forward(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    def _through_body(self, ids: torch.Tensor) -> Any:
        def stop(forward: Any, *args: Any, **kwargs: Any) -> None:
            raise _Reached(forward(*args, **kwargs))

        try:
            with _forward_of(self.network.body, stop):
                self.network.model(input_ids=ids, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        raise RuntimeError("the model does not call its decoder")

    def _through_head(self, output: Any, watching: Watching, any_id: torch.Tensor) -> torch.Tensor:
        """The gradient of the loss on labels that the model itself draws, a few tokens at a time.

        The model is given the body's result, so that it scales or caps its logits as it would.
        """
        model, hidden = self.network.model, output.last_hidden_state.detach()
        states = hidden.flatten(0, 1)
        draws = torch.rand(len(states), 1, generator=torch.Generator().manual_seed(self.number))
        height = max(1, _LOGITS_AT_ONCE // len(model.get_output_embeddings().weight))
        gradients = []
        for start in range(0, len(states), height):
            rows, drawn = states[start : start + height], draws[start : start + height]
            output.last_hidden_state = piece = rows[None].requires_grad_()
            with _forward_of(self.network.body, lambda *_, **__: output), watching:
                logits = model(input_ids=any_id, use_cache=False).logits[0]
            chances = logits.detach().softmax(1, torch.float32)
            running = chances.cumsum(1)
            labels = torch.searchsorted(running, drawn.to(rows.device) * running[:, -1:])
            labels.clamp_(max=chances.shape[1] - 1)
            chances.scatter_add_(1, labels, chances.new_full(labels.shape, -1))
            gradients += torch.autograd.grad(logits, piece, chances.to(logits.dtype))
        return torch.cat(gradients, 1).view(hidden.shape)


def require_finite(values: torch.Tensor, missing: Collection[str] = ()) -> None:
    if not values.isfinite().all():
        cause = "The checkpoint is damaged, or its training diverged."
        raise WeightmillError(
            "On the calibration text, transformers computes NaN or infinity. "
            + (f"It finds no {min(missing)} in the source." if missing else cause)
        )


class _Reached(Exception):
    """Ends a forward pass early, with a result."""


@contextmanager
def _forward_of(module: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """The replacement is given the module's own `forward` first."""
    module.forward = partial(replacement, module.forward)
    try:
        yield
    finally:
        del module.forward


def _saving_on_disk(folder: Path) -> Any:
    numbers = count()

    def write(tensor: torch.Tensor) -> tuple[Path, torch.device]:
        path = folder / f"input{next(numbers)}.safetensors"
        save_file({"values": tensor.detach().contiguous()}, path)
        return path, tensor.device

    def read(saved: tuple[Path, torch.device]) -> torch.Tensor:
        return load_file(saved[0], str(saved[1]))["values"].clone()

    return torch.autograd.graph.saved_tensors_hooks(write, read)
