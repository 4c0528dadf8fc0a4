"""From a group's rewards to its advantages."""

import math
from collections.abc import Sequence

from coppice.config import GrpoConfig
from coppice.types import Episode, Group

_SPREAD_OFFSET = 1e-6
_ROUNDING = 1e-12


def shaped_reward(episode: Episode, config: GrpoConfig) -> float | None:
    """The reward that is trained on: scaled, then penalised for length. None if unscored."""
    reward, scaling, shaping = episode.feedback.reward, config.reward_scaling, config.reward_shaping
    if reward is None:
        return None
    if scaling.enabled:
        offset = _clamp(reward, scaling.source_min, scaling.source_max) - scaling.source_min
        slope = (scaling.target_max - scaling.target_min) / (scaling.source_max - scaling.source_min)
        reward = scaling.target_min + offset * slope
    if not shaping.enabled:
        return reward
    if shaping.stop_properly_penalty_coef is not None:
        cut_off = episode.sample.stop_reason == "length"
        return reward * shaping.stop_properly_penalty_coef if cut_off else reward
    excess = len(episode.sample.tokens) - (shaping.max_response_length - shaping.overlong_buffer_length)
    return reward - max(excess, 0) * shaping.overlong_buffer_penalty / shaping.overlong_buffer_length


def group_advantages(group: Group, config: GrpoConfig) -> list[float | None]:
    """One advantage per episode. An unscored episode gets None and moves no sibling's baseline."""
    rewards = [shaped_reward(episode, config) for episode in group.episodes]
    estimator = config.adv_estimator
    advantages = iter(
        relative_rewards(
            [reward for reward in rewards if reward is not None],
            leave_one_out=estimator.use_leave_one_out_baseline,
            normalize=estimator.normalize_rewards,
        )
    )
    low, high = config.advantage_clip_low, config.advantage_clip_high
    return [None if reward is None else _clamp(next(advantages), low, high) for reward in rewards]


def relative_rewards(rewards: list[float], *, leave_one_out: bool, normalize: bool) -> list[float]:
    """Each reward less the mean of its comparison set, over that set's spread. [samples] -> [samples]"""
    if _all_equal(rewards):
        return [0.0] * len(rewards)
    relative = []
    for index, reward in enumerate(rewards):
        baseline, spread = _mean_and_spread(
            rewards[:index] + rewards[index + 1 :] if leave_one_out else rewards
        )
        scale = spread + _SPREAD_OFFSET if normalize and spread > 0 else 1.0
        relative.append((reward - baseline) / scale)
    return relative


def _mean_and_spread(rewards: Sequence[float]) -> tuple[float, float]:
    """The mean and the sample standard deviation."""
    if _all_equal(rewards):
        return rewards[0], 0.0
    mean = math.fsum(rewards) / len(rewards)
    return mean, math.hypot(*(reward - mean for reward in rewards)) / math.sqrt(len(rewards) - 1)


def _all_equal(rewards: Sequence[float]) -> bool:
    # Weighted parts reach one total by different roundings (0.1 + 0.2 against 0.3). Taken for a spread,
    # that gap would multiply a sibling's advantage by a million.
    return not rewards or math.isclose(min(rewards), max(rewards), rel_tol=_ROUNDING, abs_tol=_ROUNDING)


def _clamp(value: float, low: float | None, high: float | None) -> float:
    value = value if low is None else max(value, low)
    return value if high is None else min(value, high)
