"""The one loop of the algorithms that sample: GRPO and its family, PPO and distillation."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np

from coppice.algorithms.batch import Batch
from coppice.algorithms.loop import Loop, Metrics
from coppice.algorithms.update import Update
from coppice.errors import RunError
from coppice.objectives.advantages import has_spread, shaped_reward
from coppice.report import Diagnoses, Stopwatch, rollout_metrics, validation_metrics
from coppice.rollout.buffer import Buffer
from coppice.rollout.collector import Collector
from coppice.types import Group

# A run stops once this many steps in a row have had no reply that could be scored.
UNSCORED_STEPS = 3
# How often a step replaces the rows of which no episode could be scored.
REPLACEMENTS = 2
# The share of a dataset's recent reward that the newest step makes up.
RECENCY = 0.3


class Reinforcement(Loop):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        setup, saved, runtime = self.setup, self.journal.state, self.runtime
        self.settings = settings = self.config.rollout
        self.recent_rewards: dict[str, float] = dict(saved.get("recent_rewards", {}))
        self.unscored_steps: int = saved.get("unscored_steps", 0)
        self.held_out = setup.data.validation_prompts(settings.max_val_samples, settings.seed)
        self.diagnoses = Diagnoses(self.journal.folder.metrics())
        self.warned: set[str] = set()
        collector = Collector(
            runtime.generator,
            setup.environments,
            runtime.scorers,
            setup.chat,
            self.config,
            settings.seed,
            self.console,
        )
        counts = {"draws": self.journal.step, "groups": self.journal.step * settings.num_prompts_per_step}
        self.buffer = Buffer(collector, self.stream, self.config, self.steps, counts | saved, runtime.apart)

    def close(self) -> None:
        self.buffer.close()

    def state(self) -> dict[str, Any]:
        counts = self.buffer.state() | {"unscored_steps": self.unscored_steps}
        return super().state() | counts | {"recent_rewards": dict(self.recent_rewards)}

    def step(self, step: int, clock: Stopwatch) -> Metrics:
        fill = self._fill_with_signal if self.config.grpo.use_dynamic_sampling else self._fill
        self._publish(clock)
        sampled, kept, metrics = fill(step, clock)
        ages = [self.buffer.ages[group.id] for group in kept]
        if self.config.asynchrony.enabled:
            lag = {
                "avg_trajectory_age": fmean(ages),
                "max_trajectory_age": max(ages),
                "buffer_size": self.buffer.waiting,
            }
            metrics |= {f"train/{name}": value for name, value in lag.items()}
        batch = Batch(self.runtime, self.config, kept, step, clock, self.console)
        advantages = [batch.advantages.get(group.id) or [None] * len(group.episodes) for group in sampled]
        self.journal.folder.log_rollouts(step, "train", sampled, advantages)
        rewards = [[shaped_reward(x, self.config.rewarding) for x in group.episodes] for group in sampled]
        if self.config.estimator:
            # Dynamic sampling's surplus has signal too, though it is not trained on.
            signal = [batch.signal.get(x.id) or [has_spread(x, self.config.grpo)] for x in sampled]
            metrics |= rollout_metrics(sampled, rewards, advantages, signal)
            self._diagnose(step, self.diagnoses.trained(step, sampled, metrics))
            self._watch(sampled, metrics)
        else:
            metrics |= rollout_metrics(sampled, rewards, ())
            graded = (x for x in sampled if x.prompt.answer or self.config.env[x.prompt.env_name].interactive)
            self._report_failure("An episode failed, and is trained on as far as it went", graded)
        self.console.glimpse(sampled)
        metrics |= Update(
            self.runtime, self.config, batch, self.console, self.journal.before_update, any(ages)
        ).apply(clock)
        if self.config.estimator:  # now with the entropy
            self._diagnose(step, self.diagnoses.trained(step, sampled, metrics))
        return metrics

    def _diagnose(self, step: int, messages: Iterable[str]) -> None:
        for message in messages:
            self.console.warn(message)
            self.journal.folder.log_diagnosis(step, message)

    def _publish(self, clock: Stopwatch) -> None:
        with clock.time("prepare_for_generation/transfer_and_update_weights"):
            self.runtime.publish(self.journal.step)
        self.buffer.version, self.buffer.ages = self.journal.step, {}

    def _fill(self, step: int, clock: Stopwatch) -> tuple[list[Group], list[Group], Metrics]:
        """All that was sampled, and the step's groups. A row that fails outright gives way to another."""
        (kept,) = self.buffer.take(step, self.recent_rewards, clock)
        sampled, sets = list(kept), {rows.name: rows for rows in self.setup.data.train}
        for _ in range(REPLACEMENTS if self.config.estimator else 0):
            failed = [
                at for at, group in enumerate(kept) if all(x.feedback.reward is None for x in group.episodes)
            ]
            if not 0 < len(failed) < len(kept):  # when all fail, the rows are not the cause
                break
            prompts = []
            for group in (kept[at] for at in failed):
                rows, random = (
                    sets[group.prompt.dataset],
                    np.random.default_rng([self.settings.seed, group.id]),
                )
                prompts.append(rows[int(random.integers(len(rows)))])
                self.console.warn(
                    f"Another row takes the place of one that failed: {group.episodes[0].feedback.failure}"
                )
            for at, group in zip(failed, self.buffer.extra(prompts, clock), strict=True):
                sampled.append(group)
                kept[at] = group
        return sampled, kept, {}

    def _fill_with_signal(self, step: int, clock: Stopwatch) -> tuple[list[Group], list[Group], Metrics]:
        """Dynamic sampling. Prompts that are drawn beyond those that fill the step are not sampled."""
        grpo = self.config.grpo
        size, sampled, kept = grpo.num_prompts_per_step, [], []
        draws = (
            self.buffer.take(step, self.recent_rewards, clock)
            for _ in range(grpo.dynamic_sampling_max_gen_batches)
        )
        for count, groups in ((count, groups) for count, draw in enumerate(draws, 1) for groups in draw):
            sampled += groups
            kept += [group for group in groups if has_spread(group, grpo)]
            if len(kept) >= size:
                batches = count
                break
        else:
            self.journal.folder.log_rollouts(step, "train", sampled)
            failure = next((x.feedback.failure for group in sampled for x in group.episodes), None)
            remedy = "The task may be too hard or too easy. Raise grpo.dynamic_sampling_max_gen_batches."
            cause = f"The first reply could not be scored: {failure}" if failure else remedy
            found = f"only {len(kept)} of {len(sampled)} groups had rewards that differ"
            raise RunError(f"{found}, and a step needs {size}. {cause}")
        rewards = (shaped_reward(episode, grpo) for group in kept[:size] for episode in group.episodes)
        metrics = {
            "filtered_reward": fmean(reward for reward in rewards if reward is not None),
            "dynamic_sampling_num_gen_batches": batches,
            "dynamic_sampling_num_discarded_valid_samples": sum(len(group.episodes) for group in kept[size:]),
        }
        return sampled, kept[:size], {f"train/{name}": value for name, value in metrics.items()}

    def _warn_once(self, what: str, detail: str) -> None:
        if what not in self.warned:
            self.warned.add(what)
            self.console.warn(f"{what}: {detail}")

    def _report_failure(self, what: str, groups: Iterable[Group]) -> None:
        if failure := next(
            filter(None, (x.feedback.failure for group in groups for x in group.episodes)), None
        ):
            self._warn_once(what, failure)

    def _watch(self, groups: list[Group], metrics: Metrics) -> None:
        scaling, raw = (
            self.config.rewarding.reward_scaling,
            (x.feedback.reward for g in groups for x in g.episodes),
        )
        if scaling.enabled and any(
            x is not None and not scaling.source_min <= x <= scaling.source_max for x in raw
        ):
            remedy = f"widen {self.config.algorithm}.reward_scaling's source range, or turn it off."
            self._warn_once("Rewards are being clipped", remedy)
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
        samples = self.settings.val_num_generations_per_prompt
        self._publish(Stopwatch())
        groups = self.buffer.now(self.held_out, samples, "validation", 0, clock)
        self.journal.folder.log_rollouts(step, "validation", groups)
        self.console.samples(groups, self.config.logger.num_val_samples_to_print)
        self._report_failure("A validation episode could not be scored, and is left out", groups)
        metrics = validation_metrics(groups)
        self._diagnose(step, self.diagnoses.validated(step, groups, metrics))
        return metrics
