"""The one loop of reinforcement learning."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from coppice.algorithms.journal import Journal
from coppice.algorithms.setup import Setup, schedule
from coppice.algorithms.update import update_policy
from coppice.data import PromptStream
from coppice.errors import RunError
from coppice.objectives.advantages import group_advantages, shaped_reward
from coppice.report import Console, Diagnoses, Stopwatch, rollout_metrics, validation_metrics
from coppice.report.checks import judge
from coppice.rollout.collector import Collector
from coppice.runtime.allocator import reusing_memory
from coppice.runtime.local import LocalRuntime
from coppice.types import Group

# A run stops once this many steps in a row have had no reply that could be scored.
UNSCORED_STEPS = 3
# The share of a dataset's recent reward that the newest step makes up.
RECENCY = 0.3


@dataclass(frozen=True)
class RunResult:
    metrics: list[dict[str, Any]]  # as in metrics.jsonl
    log_dir: Path
    model_path: Path | None  # the last checkpoint; None when checkpointing is off
    complete: bool  # False when `checkpoint_must_save_by` ended it early


def train(setup: Setup, console: Console, launched: float) -> RunResult:
    stream, steps = schedule(setup)
    with Journal(setup, steps, console, launched) as journal:
        if not journal.complete:
            with setup.environments, reusing_memory():
                run = _Run(setup, stream, steps, journal, console)
                journal.keep(run.runtime, run.loop)
    result = RunResult(journal.folder.metrics(), journal.folder.path, journal.model_path, journal.complete)
    if not journal.trained:
        raise RunError(
            "nothing was trained: every reply was unscored, or cut off under grpo.overlong_filtering. "
            f"See `failure` and `stop_reason` in {result.log_dir / 'rollouts.jsonl'}."
        )
    _conclude(setup, result, console)
    return result


def _conclude(setup: Setup, result: RunResult, console: Console) -> None:
    if {metrics["train/groups_with_signal"] for metrics in result.metrics if metrics["step"]} == {0}:
        console.warn("No group had signal at any step, so the reward has taught the model nothing.")
    first, last = (result.metrics[0], result.metrics[-1]) if result.metrics else ({}, {})
    before = first.get("validation/accuracy") if first.get("step") == 0 else None
    console.finish(before, last.get("validation/accuracy"), result.model_path, result.log_dir)
    if not result.complete:
        console.result(
            "Stopped in time for checkpointing.checkpoint_must_save_by. The same command continues."
        )
        return
    verdicts = [judge(check, result.metrics) for check in setup.recipe.config.checks]
    console.result(*(f"{'Passed' if passed else 'FAILED'}: {line}" for passed, line in verdicts))
    if missed := [line for passed, line in verdicts if not passed]:
        raise RunError("\n".join([f"the run missed {len(missed)} of its {len(verdicts)} checks:", *missed]))


class _Run:
    def __init__(
        self, setup: Setup, stream: PromptStream, steps: int, journal: Journal, console: Console
    ) -> None:
        self.stream, self.steps, self.journal, self.console = stream, steps, journal, console
        self.config = config = setup.recipe.config
        saved = journal.state
        if saved:
            stream.load_state_dict(saved["stream"])
        self.recent_rewards: dict[str, float] = dict(saved.get("recent_rewards", {}))
        self.unscored_steps: int = saved.get("unscored_steps", 0)
        self.held_out = setup.data.validation_prompts(config.grpo.max_val_samples, config.grpo.seed)
        self.diagnoses = Diagnoses()
        self.runtime = LocalRuntime(config, setup.model_config, setup.chat, steps, journal.resumed)
        self.collector = Collector(
            self.runtime.generator,
            setup.environments,
            setup.chat,
            config.policy.generation,
            config.grpo.seed,
            console,
        )
        for note in self.runtime.notes:
            console.note(note)

    def loop(self) -> None:
        if not self.journal.resumed and self._validates_at(0):
            self.journal.record(self._validate(0))
        if self.journal.unrecorded:
            self._end_step(self.journal.unrecorded)
        for step in self.journal.steps():
            clock = Stopwatch()
            with clock.time("total_step_time"):
                metrics = self._step(step, clock)
            metrics |= clock.metrics("train")
            self.journal.updated(step, metrics, self._state())
            self._end_step(metrics)

    def _end_step(self, metrics: dict[str, float]) -> None:
        if self._validates_at(self.journal.step):
            self.journal.interruptible()
            metrics = metrics | self._validate(self.journal.step)
            metrics["timing/train/total_step_time"] += metrics["timing/validation/total_validation_time"]
        self.journal.record(metrics)

    def _state(self) -> dict[str, Any]:
        """No random state is needed: every draw is seeded by the run's seed and its place in the run."""
        return {
            "stream": self.stream.state_dict(),
            "recent_rewards": dict(self.recent_rewards),
            "unscored_steps": self.unscored_steps,
        }

    def _step(self, step: int, clock: Stopwatch) -> dict[str, float]:
        grpo = self.config.grpo
        with clock.time("data_processing"):
            prompts = self.stream.take(step, self.recent_rewards)
        first_id = (step - 1) * grpo.num_prompts_per_step
        groups = self.collector.collect(prompts, grpo.num_generations_per_prompt, "train", first_id, clock)
        advantages = [group_advantages(group, grpo) for group in groups]
        self.journal.folder.log_rollouts(step, "train", groups, advantages)
        rewards = [[shaped_reward(episode, grpo) for episode in group.episodes] for group in groups]
        metrics = rollout_metrics(groups, rewards, advantages)
        self._watch(groups, metrics)
        return metrics | update_policy(
            self.runtime, groups, advantages, self.config, clock, self.console, self.journal.before_update
        )

    def _watch(self, groups: list[Group], metrics: dict[str, float]) -> None:
        for message in self.diagnoses.observe(groups, metrics):
            self.console.warn(message)
        for name in dict.fromkeys(group.prompt.dataset for group in groups):
            own = (
                x.feedback.reward for group in groups if group.prompt.dataset == name for x in group.episodes
            )
            if scored := [reward for reward in own if reward is not None]:
                reward = fmean(scored)
                before = self.recent_rewards.get(name, reward)
                self.recent_rewards[name] = before + RECENCY * (reward - before)
        self.unscored_steps = 0 if "train/reward" in metrics else self.unscored_steps + 1
        if self.unscored_steps == UNSCORED_STEPS:
            failure = groups[0].episodes[0].feedback.failure
            raise RunError(
                f"no reply could be scored for {UNSCORED_STEPS} steps. The last step's first: {failure}"
            )

    def _validates_at(self, step: int) -> bool:
        grpo = self.config.grpo
        if step == 0:
            return bool(self.held_out) and grpo.val_at_start is not False
        periodic = grpo.val_period > 0 and step % grpo.val_period == 0 and step >= grpo.val_start_at
        return bool(self.held_out) and (periodic or (step == self.steps and grpo.val_at_end is not False))

    def _validate(self, step: int) -> dict[str, float]:
        """Every validation draws the same random numbers, so that only the model moves the score."""
        clock, samples = Stopwatch(), self.config.grpo.val_num_generations_per_prompt
        with clock.time("total_validation_time"):
            groups = self.collector.collect(self.held_out, samples, "validation", 0, clock)
        self.journal.folder.log_rollouts(step, "validation", groups)
        self.console.samples(groups, self.config.logger.num_val_samples_to_print)
        return validation_metrics(groups) | clock.metrics("validation")
