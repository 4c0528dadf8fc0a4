"""The keys and values of rows that began to decode together.

A prompt's are stored once, however many rows continue it. The rows of a cohort have all generated the same
number of tokens, so their own keys and values need no padding and no mask.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from coppice.models import kernels
from coppice.models.language_model import Pass, TreeModel

GROWTH = 64  # tokens by which the rows' store grows


def fill_gaps(alive: Sequence[bool]) -> list[int]:
    """An order for the survivors in which as few as possible move: the last ones take the freed places."""
    count = sum(alive)
    movers = (index for index in range(count, len(alive)) if alive[index])
    return [index if alive[index] else next(movers) for index in range(count)]


class Store:
    """Keys and values for each layer, as two tensors of [members, key heads, tokens, dim]."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def keep(self, order: list[int], tokens: int) -> None:
        """Apply an order from `fill_gaps`, in place."""
        moves = [(place, member) for place, member in enumerate(order) if place != member]
        for pair in self.layers.values():
            for side, tensor in enumerate(pair):
                for place, member in moves:
                    tensor[place, :, :tokens] = tensor[member, :, :tokens]
                pair[side] = tensor[: len(order)]


class Cohort:
    def __init__(self, model: TreeModel, lengths: list[int], counts: list[int]) -> None:
        """For prompts of these lengths, each continued by so many rows."""
        self.model = model
        self.lengths = lengths
        self.width = max(lengths)
        self.owners = [prompt for prompt, count in enumerate(counts) for _ in range(count)]
        self.generated = 0
        self.prompts, self.replies = Store(), Store()
        self._masks: dict[int | None, Tensor | None] = {}
        self._folds: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return len(self.owners)

    def positions(self) -> list[int]:
        return [self.lengths[owner] + self.generated for owner in self.owners]

    def store_prompts(self, prefill: Pass) -> None:
        members = self.model.tensor(prefill.indices)
        padded = self.model.tensor(
            np.stack([np.pad(at, (0, self.width - len(at))) for at in prefill.offsets])
        )
        for layer, pair in prefill.keys_values.items():
            if layer not in self.prompts.layers:
                self.prompts.layers[layer] = [_blank(flat, len(self.lengths), self.width) for flat in pair]
            for stored, flat in zip(self.prompts.layers[layer], pair, strict=True):
                stored[members] = flat[0][:, padded].transpose(0, 1)

    def retire(self, alive: Sequence[bool]) -> list[int]:
        """Drop finished rows, and prompts with no row left. Returns the other rows, in their new order."""
        rows = fill_gaps(alive)
        if len(rows) < len(self):
            owners = [self.owners[row] for row in rows]
            prompts = fill_gaps([prompt in owners for prompt in range(len(self.lengths))])
            self.replies.keep(rows, self.generated)
            self.prompts.keep(prompts, self.width)
            self.lengths = [self.lengths[prompt] for prompt in prompts]
            self.owners = [prompts.index(owner) for owner in owners]
            self._masks, self._folds = {}, {}
        return rows

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """One new token for each row. [rows, heads, dim] -> [rows, heads, dim]"""
        rows, key_heads, dim = key.shape
        # The query heads that share a key head stand in for queries, so its keys are read once for all.
        query = query.reshape(rows, key_heads, -1, dim)
        seen = slice(max(0, self.generated + 1 - window) if window else 0, self.generated + 1)
        keys, values = self._append(layer, key, value)
        own, own_sum = kernels.attend(query, keys[:, :, seen], values[:, :, seen], scale)

        # So do the rows that share a prompt.
        fold, unfold = self._fold(key_heads)
        keys, values = self.prompts.layers[layer]
        folded = query.flatten(0, 1).index_select(0, fold).view(len(keys), key_heads, -1, dim)
        shared, shared_sum = kernels.attend(folded, keys, values, scale, self._mask(window, query.dtype))
        shared = shared.reshape(len(fold), -1).index_select(0, unfold).view(own.shape)
        shared_sum = shared_sum.reshape(len(fold), -1).index_select(0, unfold).view(own_sum.shape)
        weight = shared_sum.sub_(own_sum).sigmoid_().unsqueeze(-1)
        return own.lerp_(shared, weight.to(own.dtype)).reshape(rows, -1, own.shape[-1])

    def advance(self) -> None:
        self.generated += 1
        self._masks = {window: mask for window, mask in self._masks.items() if window is None}

    def _append(self, layer: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.generated % GROWTH == 0:
            grown = [_blank(new, len(self), self.generated + GROWTH) for new in (key, value)]
            for larger, stored in zip(grown, self.replies.layers.get(layer, ()), strict=False):
                larger[:, :, : self.generated] = stored
            self.replies.layers[layer] = grown
        pair = self.replies.layers[layer]
        pair[0].select(2, self.generated).copy_(key)
        pair[1].select(2, self.generated).copy_(value)
        return pair

    def _fold(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [rows, key heads] to [prompts, key heads, most rows of a prompt], and back."""
        if key_heads not in self._folds:
            owners = np.array(self.owners)
            ranks = np.tril(owners[:, None] == owners, -1).sum(1)
            places = (owners[:, None] * key_heads + np.arange(key_heads)) * (ranks.max() + 1) + ranks[:, None]
            fold = np.zeros(len(self.lengths) * key_heads * (ranks.max() + 1), dtype=np.int64)
            fold[places.ravel()] = np.arange(places.size)
            self._folds[key_heads] = self.model.tensor(fold), self.model.tensor(places.ravel())
        return self._folds[key_heads]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """Hides the padding after shorter prompts, and what has left the window. [prompts, 1, 1, width]"""
        if window not in self._masks:
            behind = self.model.tensor(np.array(self.lengths)[:, None] - np.arange(self.width))
            hidden = (behind <= 0) | (behind + self.generated >= window) if window else behind <= 0
            self._masks[window] = kernels.hide(hidden, dtype)[:, None, None]
        return self._masks[window]


def _blank(like: Tensor, members: int, tokens: int) -> Tensor:
    return like.new_empty(members, like.shape[1], tokens, like.shape[-1])
