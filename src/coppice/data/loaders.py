"""Dataloaders and batches, shaped as a NeMo RL mixing function expects them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np

from coppice.data.sets import RowSet
from coppice.types import Message, Prompt, Transcript


class MessageLog(list[Message]):
    """A prompt's messages. It remembers the prompt, so a batch may be cut and joined in any way."""

    def __init__(self, prompt: Prompt | Transcript) -> None:
        super().__init__(dict(message) for message in prompt.messages)
        self.prompt = prompt


class BatchedDataDict(dict[str, list[Any]]):
    """Columns of equal length, one item a prompt."""

    @classmethod
    def from_prompts(cls, prompts: Sequence[Prompt | Transcript]) -> Self:
        return cls(
            message_log=[MessageLog(prompt) for prompt in prompts],
            task_name=[prompt.dataset for prompt in prompts],
            idx=[prompt.row for prompt in prompts],
            length=[len(prompt.tokens) for prompt in prompts],
            extra_env_info=[{"ground_truth": prompt.answer} for prompt in prompts],
        )

    @classmethod
    def from_batches(cls, batches: Iterable[Mapping[str, Sequence[Any]]]) -> Self:
        joined = cls()
        for batch in batches:
            for name, column in batch.items():
                joined.setdefault(name, []).extend(column)
        return joined

    @property
    def size(self) -> int:
        return len(self.get("message_log", ()))

    def select_indices(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)
        return type(self)({name: [column[index] for index in chosen] for name, column in self.items()})

    def slice(self, start: int, end: int) -> Self:
        return self.select_indices(range(self.size)[start:end])


class Loader:
    """Whole batches from some datasets. Each `iter` begins the next epoch, in its own order."""

    def __init__(self, sets: Sequence[RowSet[Any]], batch_size: int, seed: tuple[int, int] | None) -> None:
        self.batch_size = batch_size
        self.epochs_begun = 0
        self._sets, self._seed = sets, seed
        self._starts = [0, *accumulate(map(len, sets))]

    def __len__(self) -> int:
        return self._starts[-1] // self.batch_size

    def __iter__(self) -> "Epoch":
        self.epochs_begun += 1
        return Epoch(self, self.epochs_begun - 1)

    def order(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(self._starts[-1])
        return np.random.default_rng([*self._seed, epoch]).permutation(self._starts[-1])

    def prompt(self, index: int) -> Prompt | Transcript:
        part = bisect_right(self._starts, index) - 1
        return self._sets[part][index - self._starts[part]]


class Epoch(Iterator[BatchedDataDict]):
    """One pass over a loader. Two numbers say where it stands, which is what makes resuming exact."""

    def __init__(self, loader: Loader, number: int, batches_taken: int = 0) -> None:
        self.loader, self.number, self.batches_taken = loader, number, batches_taken
        self._order = loader.order(number)

    def __next__(self) -> BatchedDataDict:
        if self.batches_taken >= len(self.loader):
            raise StopIteration
        start = self.batches_taken * self.loader.batch_size
        self.batches_taken += 1
        indices = self._order[start : start + self.loader.batch_size].tolist()
        return BatchedDataDict.from_prompts([self.loader.prompt(index) for index in indices])


def next_batch(name: str, iterators: dict[str, Any], loaders: Mapping[str, Any]) -> BatchedDataDict:
    """One batch from the loader called `name`, which starts a new epoch when it has run out."""
    batch = next(iterators[name], None)
    if batch is None:
        iterators[name] = iter(loaders[name])
        batch = next(iterators[name])
    return batch
