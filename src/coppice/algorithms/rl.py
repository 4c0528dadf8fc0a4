"""The one loop of reinforcement learning."""

from statistics import fmean
from typing import Any

from coppice.algorithms.loop import Loop, Metrics
from coppice.algorithms.update import update_policy
from coppice.errors import RunError
from coppice.objectives.advantages import group_advantages, shaped_reward
from coppice.report import Diagnoses, Stopwatch, rollout_metrics, validation_metrics
from coppice.rollout.collector import Collector
from coppice.types import Group

# A run stops once this many steps in a row have had no reply that could be scored.
UNSCORED_STEPS = 3
# The share of a dataset's recent reward that the newest step makes up.
RECENCY = 0.3


class Reinforcement(Loop):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        setup, grpo, saved = self.setup, self.config.grpo, self.journal.state
        self.recent_rewards: dict[str, float] = dict(saved.get("recent_rewards", {}))
        self.unscored_steps: int = saved.get("unscored_steps", 0)
        self.held_out = setup.data.validation_prompts(grpo.max_val_samples, grpo.seed)
        self.diagnoses = Diagnoses()
        generation = self.config.policy.generation
        self.collector = Collector(
            self.runtime.generator, setup.environments, setup.chat, generation, grpo.seed, self.console
        )

    def state(self) -> dict[str, Any]:
        own = {"recent_rewards": dict(self.recent_rewards), "unscored_steps": self.unscored_steps}
        return super().state() | own

    def step(self, step: int, clock: Stopwatch) -> Metrics:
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

    def validate(self, step: int, clock: Stopwatch) -> Metrics:
        """Every validation draws the same random numbers, so that only the model moves the score."""
        samples = self.config.grpo.val_num_generations_per_prompt
        groups = self.collector.collect(self.held_out, samples, "validation", 0, clock)
        self.journal.folder.log_rollouts(step, "validation", groups)
        self.console.samples(groups, self.config.logger.num_val_samples_to_print)
        return validation_metrics(groups)
