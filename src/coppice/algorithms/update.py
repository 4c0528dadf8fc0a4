"""One step's weight updates, from its batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from coppice.algorithms.batch import Batch, Reply, joined, token_counts
from coppice.config import Config
from coppice.models.distribution import Logprobs
from coppice.objectives.distillation import distillation_loss
from coppice.objectives.policy_loss import Replies, loss_denominator, policy_loss
from coppice.objectives.returns import value_loss
from coppice.objectives.sums import LossSums, loss_metrics
from coppice.report import Console, Stopwatch
from coppice.runtime.local import LocalRuntime
from coppice.train.learner import Learner
from coppice.train.optimizer import Optimizer

Metrics = dict[str, float]


@dataclass(frozen=True)
class Update:
    runtime: LocalRuntime
    config: Config
    batch: Batch
    console: Console
    before_update: Callable[[], None]

    def apply(self, clock: Stopwatch) -> Metrics:
        """In each epoch, update once for each global batch and then advance the schedule."""
        runtime, config, metrics = self.runtime, self.config, dict(self.batch.metrics)
        for _ in range(config.ppo.ppo_epochs if config.ppo else 1):
            if runtime.critic and config.value:
                with clock.time("value_training"):
                    size, learn = (
                        config.value.train_global_batch_size,
                        partial(self._fit_values, runtime.critic[0]),
                    )
                    figures = self._epoch(runtime.critic[1], size, learn)
                metrics |= {f"critic/{name}": value for name, value in figures.items()}
            if not self.batch.warming_up:
                with clock.time("policy_training"):
                    learn = partial(self._imitate if runtime.teacher else self._reinforce)
                    metrics |= self._epoch(runtime.optimizer, config.policy.train_global_batch_size, learn)
        lengths = [token_counts(batch) for batch in self.batch.slices(config.policy.train_global_batch_size)]
        metrics |= {
            "num_valid_samples": sum(map(len, lengths)),
            "global_valid_seqs": fmean(map(len, lengths)),
            "global_valid_toks": fmean(map(sum, lengths)),
        }
        return {f"train/{name}": value for name, value in metrics.items()}

    def _epoch(
        self, optimizer: Optimizer, size: int, learn: Callable[[list[Reply], list[LossSums]], float]
    ) -> Metrics:
        self.console.phase("training", len(self.batch.replies))
        sums: list[LossSums] = []
        losses, lr = [], optimizer.lr
        for batch in self.batch.slices(size):
            losses.append(learn(batch, sums))
            self.before_update()
            norm = optimizer.step()
        optimizer.tick()
        return loss_metrics(sums) | {"loss": fmean(losses), "grad_norm": norm, "lr": lr}

    def _reinforce(self, whole: list[Reply], sums: list[LossSums]) -> float:
        config, batch = self.config.loss_fn, self.batch.with_gradient(whole)
        denominator = loss_denominator(token_counts(whole), config)
        nll_weight = config.positive_example_nll_weight if self.config.ppo else 0.0
        rewarded_tokens = max(sum(token_counts([reply for reply in whole if reply.reward > 0])), 1)
        self.console.advance(len(whole) - len(batch))

        def loss(indices: list[int], logprobs: Logprobs) -> Tensor:
            replies = [batch[index] for index in indices]
            lengths = token_counts(replies)
            if replies[0].old is None:
                for reply, own in zip(replies, torch.stack(logprobs, 1).detach().split(lengths), strict=True):
                    reply.old = own
            sequence = torch.repeat_interleave(torch.tensor(lengths)).to(logprobs.filtered.device)
            flat = Replies(
                sequence,
                joined(reply.advantages for reply in replies),
                joined(reply.sampler for reply in replies),
                joined(reply.old for reply in replies)[:, 0],
                joined(reply.reference for reply in replies) if config.kl_in_loss else None,
            )
            sums.append(policy_loss(logprobs.filtered, logprobs.unfiltered, flat, config))
            self.console.advance(len(indices))
            if not nll_weight:
                return sums[-1].loss / denominator
            rewarded = flat.sampler.new_tensor([reply.reward > 0 for reply in replies])[sequence]
            surprise = -logprobs.filtered.nan_to_num(neginf=0.0)
            sums[-1].add_mean("positive_nll_loss", surprise, rewarded)
            return sums[-1].loss / denominator + nll_weight * (surprise * rewarded).sum() / rewarded_tokens

        return self.runtime.policy.forward_backward([reply.targets for reply in batch], loss)

    def _fit_values(self, critic: Learner, batch: list[Reply], sums: list[LossSums]) -> float:
        def loss(indices: list[int], values: Logprobs) -> Tensor:
            old, returns = (
                joined(batch[at].values for at in indices),
                joined(batch[at].returns for at in indices),
            )
            sums.append(value_loss(values.unfiltered, old, returns, self.config.value_loss_fn))
            self.console.advance(len(indices))
            return sums[-1].loss / tokens

        tokens = sum(token_counts(batch))
        return critic.forward_backward([reply.targets for reply in batch], loss)

    def _imitate(self, batch: list[Reply], sums: list[LossSums]) -> float:
        def reading(logits: Tensor, top: Tensor) -> Tensor:
            return distillation_loss(self.runtime.distribution.scaled(logits), top, self.config.loss_fn)

        def loss(indices: list[int], divergences: Tensor) -> Tensor:
            self.console.advance(len(indices))
            return divergences.sum() / tokens

        tokens, tops = sum(token_counts(batch)), [joined([reply.teacher]) for reply in batch]
        return self.runtime.policy.read_backward([reply.targets for reply in batch], reading, loss, tops)
