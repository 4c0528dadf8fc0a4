"""Logprobs of sequences under a model, or its scores in their place, and gradients of a loss on them."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from coppice.models.distribution import Distribution, Logprobs, Reading, by_chunks
from coppice.models.language_model import LanguageModel
from coppice.models.tree import Path
from coppice.types import Targets

# Some of the sequences, by index, and the logprobs of their targets in turn -> their share of the loss.
Loss = Callable[[list[int], Logprobs], Tensor]


class Learner:
    """The budgets are tokens in a pass, with and without gradients. They change no result.

    A loss sees each run of `together` sequences whole.
    """

    def __init__(
        self,
        model: LanguageModel,
        distribution: Distribution,
        train_budget: int,
        forward_budget: int,
        together: int = 1,
    ) -> None:
        self.together = together
        self.model = model
        self.distribution = distribution
        self.train_budget = train_budget
        self.forward_budget = forward_budget

    def forward(self, sequences: Sequence[Targets], done: Callable[[int], object] = int) -> list[Tensor]:
        """Each sequence's logprobs. `done` hears how many sequences each pass finished."""
        return [each[:, 0] for each in self.read(sequences, self.logprobs, done)]

    def forward_backward(self, sequences: Sequence[Targets], loss: Loss) -> float:
        """Add the loss's gradient to the model's, and return the loss."""
        return self.read_backward(
            sequences, self.logprobs, lambda indices, read: loss(indices, Logprobs(*read.unbind(-1)))
        )

    def logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The usual reading: [tokens, 2], filtered and unfiltered."""
        return (
            logits.float().expand(-1, 2)
            if self.model.scores
            else self.distribution.of_targets(logits, targets)
        )

    @torch.no_grad()
    def read(
        self, sequences: Sequence[Targets], reading: Reading, done: Callable[[int], object]
    ) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for indices, read in self._passes(sequences, self.forward_budget, reading, None):
            lengths = [len(sequences[index].positions) for index in indices]
            results.update(zip(indices, read.split(lengths), strict=True))
            done(len(indices))
        return [results[index] for index in range(len(sequences))]

    @torch.enable_grad()
    def read_backward(
        self,
        sequences: Sequence[Targets],
        reading: Reading,
        loss: Callable[[list[int], Tensor], Tensor],
        given: Sequence[Tensor] | None = None,
    ) -> float:
        """`reading` gets each sequence's `given`, or else its target tokens."""
        self.model.allocate_gradients()
        total = torch.zeros((), device=self.model.device)
        for indices, read in self._passes(sequences, self.train_budget, reading, given):
            share = loss(indices, read)
            share.backward()
            total += share.detach()
        return total.item()

    def _passes(
        self, sequences: Sequence[Targets], budget: int, reading: Reading, given: Sequence[Tensor] | None
    ) -> Iterator[tuple[list[int], Tensor]]:
        # The output at a position scores the token after it, so the last target is never an input.
        paths = [
            Path(each.tokens[: each.positions[-1]], [at - 1 for at in each.positions]) for each in sequences
        ]
        model = self.model
        for done in model.passes(paths, budget, self.together):
            members = [sequences[index] for index in done.indices]
            if model.scores:
                yield done.indices, reading(model.head(done.states), done.states)
                continue
            if given is None:
                own = model.tensor([each.tokens[at] for each in members for at in each.positions])
            else:
                own = torch.cat([given[index] for index in done.indices])
            yield done.indices, by_chunks(model.head, done.states, reading, own, model.vocabulary)
