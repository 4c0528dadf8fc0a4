"""Scored groups written out by hand."""

from collections.abc import Sequence

from coppice.types import Episode, Feedback, Group, Prompt, Sample, StopReason, Targets

QUESTION = {"role": "user", "content": "What is 6 x 7?"}


def episode(
    reward: float | Feedback | None, length: int = 2, stop: StopReason = "stop_token", text: str = "42"
) -> Episode:
    if not isinstance(reward, Feedback):
        reward = Feedback(reward, failure="no verdict in 5 s" if reward is None else None)
    sample = Sample([7] * length, [-1.0] * length, stop)
    targets = Targets([1, 2, 3, *sample.tokens], range(3, 3 + length))
    return Episode(sample, [QUESTION, {"role": "assistant", "content": text}], reward, targets, [length])


def group(
    episodes: Sequence[Episode | float | None], dataset: str = "sums", id: int = 0, row: int = 0
) -> Group:
    """A bare reward stands for an ordinary episode with that reward. The prompt has three tokens."""
    prompt = Prompt(dataset, row, [QUESTION], [1, 2, 3], "42", {}, "math")
    return Group(id, prompt, [item if isinstance(item, Episode) else episode(item) for item in episodes])
