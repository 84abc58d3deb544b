"""Every product with a weight, and every look-up in one, reported when its gradient is known."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weightmill.fitting.network import Weights

# How a weight is used: as [outputs, inputs], as [inputs, outputs], or as a table of rows.
PRODUCT, TRANSPOSED, LOOKUP = "product", "transposed", "lookup"
_PRODUCTS = {torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__}
_PRODUCTS |= {torch.bmm, torch.Tensor.bmm}


class Use(NamedTuple):
    name: str
    way: str

    def stack(self, weights: Weights) -> torch.Tensor:
        """As [matrices, outputs, inputs]."""
        stack = weights[self.name].view(-1, *weights[self.name].shape[-2:])
        return stack.mT if self.way == TRANSPOSED else stack


class Observer(Protocol):
    def expect(self, use: Use, shape: torch.Size, tokens: int) -> None:
        """In the forward pass. `shape` is that of `Use.stack`."""

    def observe(self, use: Use, matrix: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        """In the backward pass, with a row for each token. A look-up's inputs are its ids."""


class Watching(TorchFunctionMode):
    """It knows weights by their memory, so a module may index or transpose them as it likes."""

    def __init__(self, weights: Weights, observer: Observer) -> None:
        super().__init__()
        self._weights, self._observer = weights, observer
        self._names = {
            _address(weight): name for name, weight in weights.items() if weight.ndim > 1
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if kwargs is not None and kwargs.keys() - {"bias"} and func is not functional.embedding:
            return func(*args, **kwargs)
        if func is functional.linear and self._is_known(args[1]):
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            outputs = self._product(args[0], args[1])
            return outputs if bias is None else outputs + bias
        if func is torch.addmm and self._is_known(args[2]):
            return self._product(args[1], args[2].mT) + args[0]
        if func in _PRODUCTS and self._is_known(args[1]):
            if args[1].ndim == 2:
                return self._product(args[0], args[1].mT)
            if args[0].shape[:-2] == args[1].shape[:-2]:
                return torch.stack(list(map(self._product, args[0], args[1].mT)))
        result = func(*args, **(kwargs or {}))
        if func is functional.embedding and self._is_known(args[1]):
            return self._looked_up(args[0], args[1], result)
        return result

    def _is_known(self, view: Any) -> bool:
        """Whether it is whole matrices of a weight."""
        if not isinstance(view, torch.Tensor) or view.ndim not in (2, 3):
            return False
        name = self._names.get(_address(view))
        return name is not None and sorted(view.shape[-2:]) == sorted(
            self._weights[name].shape[-2:]
        )

    def _product(self, inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        use = Use(self._names[_address(matrix)], PRODUCT if matrix.stride(1) == 1 else TRANSPOSED)
        rows, observer = inputs.reshape(-1, inputs.shape[-1]), self._observer
        observer.expect(use, use.stack(self._weights).shape, len(rows))
        number = int(matrix.storage_offset()) // matrix.numel()
        saved = _Saving.apply(rows, matrix)  # type: ignore[no-untyped-call]
        outputs: torch.Tensor = _Product.apply(saved, matrix, (observer, use, number))  # type: ignore[no-untyped-call]
        return outputs.view(*inputs.shape[:-1], len(matrix))

    def _looked_up(
        self, ids: torch.Tensor, table: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        use, observer = Use(self._names[_address(table)], LOOKUP), self._observer
        observer.expect(use, use.stack(self._weights).shape, ids.numel())

        def observe(gradients: torch.Tensor) -> None:
            observer.observe(use, 0, ids.reshape(-1), gradients.reshape(ids.numel(), -1))

        rows.requires_grad_().register_hook(observe)  # type: ignore[no-untyped-call]
        return rows.clone()


class _Saving(torch.autograd.Function):
    """A product's operands, saved before it is computed.

    A layer that runs again stops once all is saved, so it is spared its last product.
    """

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, matrix)
        return inputs.view_as(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, matrix: torch.Tensor, report: Any) -> torch.Tensor:
        ctx.saving, ctx.report = inputs.grad_fn, report
        return inputs @ matrix.T

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (inputs, matrix), (observer, use, number) = ctx.saving.saved_tensors, ctx.report
        observer.observe(use, number, inputs, gradients[0])
        return gradients[0] @ matrix, None, None


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
