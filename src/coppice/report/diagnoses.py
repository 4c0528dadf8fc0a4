"""Plain explanations of why a run is not learning."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from coppice.types import Group

# A weak model on a small batch often goes two or three steps without a right answer, then learns.
_STEPS_WITHOUT_SIGNAL = 5
_STEPS_CUT_OFF = 3


@dataclass(frozen=True)
class _History:
    groups: Sequence[Group]  # of the latest step
    metrics: Sequence[Mapping[str, float]]  # of the latest steps, oldest first

    def held(self, name: str, steps: int, test: Callable[[float], bool]) -> bool:
        """Whether the metric passed the test at each of the last `steps` steps."""
        values = [metrics[name] for metrics in list(self.metrics)[-steps:] if name in metrics]
        return len(values) == steps and all(map(test, values))


class Diagnoses:
    """Watches training steps and names each kind of trouble once."""

    def __init__(self) -> None:
        self._metrics: deque[Mapping[str, float]] = deque(maxlen=max(_STEPS_WITHOUT_SIGNAL, _STEPS_CUT_OFF))
        self._checks = [_graders_fail, _no_signal, _cut_off]

    def observe(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> list[str]:
        """The new messages after a training step. `metrics` includes the step's `rollout_metrics`."""
        self._metrics.append(dict(metrics))
        history = _History(groups, self._metrics)
        found = {check: message for check in self._checks if (message := check(history))}
        self._checks = [check for check in self._checks if check not in found]
        return list(found.values())


def _graders_fail(history: _History) -> str | None:
    verdicts = [(group.prompt, episode.feedback) for group in history.groups for episode in group.episodes]
    failed = [(prompt, feedback) for prompt, feedback in verdicts if feedback.reward is None]
    if not failed:
        return None
    prompt, feedback = failed[0]
    return (
        f"{len(failed)} of {len(verdicts)} replies in this step could not be scored and are not trained on. "
        f"The first, for {prompt.dataset} row {prompt.row}: {feedback.failure or 'no reason was given'}\n"
        "Likely causes: the reward function raises, returns no number or runs out of time on some replies. "
        "train/num_unscored counts them, and `failure` in rollouts.jsonl gives each reason."
    )


def _no_signal(history: _History) -> str | None:
    if not history.held("train/groups_with_signal", _STEPS_WITHOUT_SIGNAL, lambda share: share == 0):
        return None
    rewards = {episode.feedback.reward for group in history.groups for episode in group.episodes}
    scored = [reward for reward in rewards if reward is not None]
    if not scored:
        cause = "No reply in the last step could be scored."
    elif len(scored) == 1:
        cause = f"Every reward in the last step was {scored[0]:g}."
    else:
        cause = "Rewards differ only between prompts."
    return (
        f"No group has had signal for {_STEPS_WITHOUT_SIGNAL} steps: all the replies to a prompt score the "
        f"same, so the reward teaches the model nothing. {cause}\n"
        "Likely causes: the task is too hard or too easy for this model; the reward ignores the reply or "
        "cannot find the answer in it (see `extracted` in rollouts.jsonl); or the replies are too alike "
        "(raise policy.generation.temperature or num_generations_per_prompt)."
    )


def _cut_off(history: _History) -> str | None:
    if not history.held("train/truncation_rate", _STEPS_CUT_OFF, lambda share: share > 0.5):
        return None
    scored = [(x.feedback.reward, x.sample.stop_reason) for group in history.groups for x in group.episodes]
    rewards = {reward for reward, _ in scored if reward is not None}
    if len(rewards) > 1 and (max(rewards), "length") in scored:
        return None  # the best reward fits in the limit
    return (
        f"Most replies have been cut off at the length limit for {_STEPS_CUT_OFF} steps "
        f"({history.metrics[-1]['train/truncation_rate']:.0%} in the last), so they are scored unfinished.\n"
        "Likely causes: policy.generation.max_new_tokens or policy.max_total_sequence_length is too low for "
        "the task, or the model ends its turn with a token that is not in policy.generation.stop_token_ids."
    )
