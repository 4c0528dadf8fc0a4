"""Logprobs of sequences under a model, or its scores in their place, and gradients of a loss on them."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from coppice.models.distribution import Distribution, Logprobs, target_logprobs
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

    @torch.no_grad()
    def forward(self, sequences: Sequence[Targets], done: Callable[[int], object] = int) -> list[Tensor]:
        """Each sequence's logprobs. `done` hears how many sequences each pass finished."""
        results: dict[int, Tensor] = {}
        for indices, logprobs in self._passes(sequences, self.forward_budget):
            lengths = [len(sequences[index].positions) for index in indices]
            results.update(zip(indices, logprobs.filtered.split(lengths), strict=True))
            done(len(indices))
        return [results[index] for index in range(len(sequences))]

    @torch.enable_grad()
    def forward_backward(self, sequences: Sequence[Targets], loss: Loss) -> float:
        """Add the loss's gradient to the model's, and return the loss."""
        self.model.allocate_gradients()
        total = torch.zeros((), device=self.model.device)
        for indices, logprobs in self._passes(sequences, self.train_budget):
            share = loss(indices, logprobs)
            share.backward()
            total += share.detach()
        return total.item()

    def _passes(self, sequences: Sequence[Targets], budget: int) -> Iterator[tuple[list[int], Logprobs]]:
        # The output at a position scores the token after it, so the last target is never an input.
        paths = [
            Path(each.tokens[: each.positions[-1]], [at - 1 for at in each.positions]) for each in sequences
        ]
        model = self.model
        for done in model.passes(paths, budget, self.together):
            if model.scores:
                scores = model.head(done.states)[:, 0].float()
                yield done.indices, Logprobs(scores, scores)
                continue
            members = [sequences[index] for index in done.indices]
            targets = model.tensor([each.tokens[at] for each in members for at in each.positions])
            yield (
                done.indices,
                target_logprobs(model.head, done.states, targets, self.distribution, model.vocabulary),
            )
