"""Keeps the linear layers' outputs from sampling, so that training need not compute them again.

Nothing records which token an output was for. A few random projections of `W x` cost almost nothing as
`(r W) x`, and they both find a kept output and prove it (Freivalds' check). What the sampler computed
otherwise than the trainer would is not found, so the gap between their logprobs still shows its faults.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

PROJECTIONS = 8
TOLERANCE = 2e-5  # of an output's length. float32 rounds a product to about 1e-6


@cache
def _directions(width: int) -> Tensor:
    return torch.randn(width, PROJECTIONS, generator=torch.Generator().manual_seed(0))


class Recording:
    """Room for a product's first outputs. It is made once, as pieces would lie all over the heap."""

    def __init__(self, tokens: int, width: int) -> None:
        self._room, self._filled = torch.empty(tokens, width), 0

    def keep(self, outputs: Tensor) -> None:
        if free := len(self._room) - self._filled:
            rows = outputs.flatten(0, -2)[:free]
            self._room.narrow(0, self._filled, len(rows)).copy_(rows)
            self._filled += len(rows)

    def take(self) -> Tensor:
        """[tokens, width], valid until more is kept."""
        filled, self._filled = self._filled, 0
        return self._room[:filled]


class Table:
    """One layer's kept [tokens, outputs]. A small update can move them by less than TOLERANCE, so drop it."""

    def __init__(self, outputs: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        directions = _directions(len(weight))
        self._weight = weight.T @ directions
        self._bias = directions.new_zeros(PROJECTIONS) if bias is None else bias @ directions
        projected = outputs @ directions
        first, self._order = projected[:, 0].sort(stable=True)
        self._outputs, self._projected = outputs, projected[self._order]
        self._borders = (first[1:] + first[:-1]) / 2

    def outputs(self, inputs: Tensor, compute: Callable[[Tensor | slice], Tensor]) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]. `compute` is told the tokens for which none is kept."""
        wanted = torch.addmm(self._bias, inputs, self._weight)
        nearest = torch.bucketize(wanted[:, 0].contiguous(), self._borders)
        gaps = self._projected.index_select(0, nearest).sub_(wanted).norm(dim=1)
        missing = (gaps < TOLERANCE * wanted.norm(dim=1)).logical_not_().nonzero()[:, 0]
        if len(missing) == len(wanted):
            return compute(slice(None))
        outputs = self._outputs.index_select(0, self._order[nearest])
        return outputs.index_copy_(0, missing, compute(missing)) if len(missing) else outputs
