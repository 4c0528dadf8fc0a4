"""One step's weight updates, from its scored groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from coppice.config import Config
from coppice.models.distribution import Logprobs
from coppice.objectives.policy_loss import LossSums, Replies, loss_denominator, loss_metrics, policy_loss
from coppice.report import Console, Stopwatch
from coppice.runtime.local import LocalRuntime
from coppice.train.learner import Learner
from coppice.types import Group, Targets


@dataclass
class _Reply:
    targets: Targets
    advantage: float
    sampler: list[float]
    old: Tensor | None = None
    reference: Tensor | None = None


def update_policy(
    runtime: LocalRuntime,
    groups: Sequence[Group],
    advantages: Sequence[Sequence[float | None]],
    config: Config,
    clock: Stopwatch,
    console: Console,
    before_update: Callable[[], None],
) -> dict[str, float]:
    """Update once for each global batch, then advance the schedule. Returns the `train/` metrics."""
    batches = _global_batches(groups, advantages, config)
    lengths = [[len(reply.sampler) for reply in batch] for batch in batches]
    if not runtime.uses_reference:
        batches = [_with_gradient(batch) for batch in batches]
    replies = list(chain(*batches))

    with clock.time("policy_and_reference_logprobs"):
        if runtime.uses_reference:
            with runtime.reference() as reference:
                for reply, logprobs in zip(replies, _score(reference, replies, console), strict=True):
                    reply.reference = logprobs
        later = replies[len(batches[0]) :]  # the first update's old logprobs are its own
        for reply, logprobs in zip(later, _score(runtime.policy, later, console), strict=True):
            reply.old = logprobs

    console.phase("training", len(replies))
    sums: list[LossSums] = []
    losses, lr = [], runtime.optimizer.lr
    with clock.time("policy_training"):
        for batch, counted in zip(batches, lengths, strict=True):
            denominator = loss_denominator(counted, config.loss_fn)
            losses.append(_add_gradient(runtime.policy, batch, denominator, config, sums, console))
            before_update()
            norm = runtime.optimizer.step()
        runtime.optimizer.tick()

    metrics = loss_metrics(sums) | {
        "loss": fmean(losses),
        "grad_norm": norm,
        "lr": lr,
        "num_valid_samples": sum(map(len, lengths)),
        "global_valid_seqs": fmean(map(len, lengths)),
        "global_valid_toks": fmean(map(sum, lengths)),
    }
    return {f"train/{name}": value for name, value in metrics.items()}


def _global_batches(
    groups: Sequence[Group], advantages: Sequence[Sequence[float | None]], config: Config
) -> list[list[_Reply]]:
    """Consecutive slices of the step's replies, less those that are unscored or filtered out."""
    replies: list[_Reply | None] = []
    for group, values in zip(groups, advantages, strict=True):
        for episode, advantage in zip(group.episodes, values, strict=True):
            sample, tokens = episode.sample, group.prompt.tokens + episode.sample.tokens
            if advantage is None or (config.grpo.overlong_filtering and sample.stop_reason == "length"):
                replies.append(None)
            else:
                targets = Targets(tokens, range(len(group.prompt.tokens), len(tokens)))
                replies.append(_Reply(targets, advantage, sample.logprobs))
    size = config.policy.train_global_batch_size
    return [list(filter(None, replies[start : start + size])) for start in range(0, len(replies), size)]


def _with_gradient(batch: list[_Reply]) -> list[_Reply]:
    """With no KL term, an advantage of 0 is a gradient of 0. One reply stays, to check the sampler by."""
    return [reply for reply in batch if reply.advantage != 0] or batch[:1]


def _score(learner: Learner, replies: list[_Reply], console: Console) -> list[Tensor]:
    console.phase("logprobs", len(replies))
    return learner.forward([reply.targets for reply in replies], console.advance)


def _add_gradient(
    policy: Learner,
    batch: list[_Reply],
    denominator: float,
    config: Config,
    sums: list[LossSums],
    console: Console,
) -> float:
    def loss(indices: list[int], logprobs: Logprobs) -> Tensor:
        replies = _flatten([batch[index] for index in indices], logprobs.filtered)
        sums.append(policy_loss(logprobs.filtered, logprobs.unfiltered, replies, config.loss_fn))
        console.advance(len(indices))
        return sums[-1].loss / denominator

    return policy.forward_backward([reply.targets for reply in batch], loss)


def _flatten(replies: list[_Reply], like: Tensor) -> Replies:
    lengths = torch.tensor([len(reply.sampler) for reply in replies])
    sequence = torch.repeat_interleave(lengths).to(like.device)
    return Replies(
        sequence=sequence,
        advantages=like.new_tensor([reply.advantage for reply in replies])[sequence],
        sampler=like.new_tensor([logprob for reply in replies for logprob in reply.sampler]),
        old=_joined([reply.old for reply in replies]),
        reference=_joined([reply.reference for reply in replies]),
    )


def _joined(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None
