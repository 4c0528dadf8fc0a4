"""The one loop of reinforcement learning."""

from dataclasses import dataclass
from pathlib import Path

from coppice.algorithms.setup import Setup
from coppice.algorithms.update import update_policy
from coppice.errors import RunError
from coppice.models.saving import save_model
from coppice.objectives.advantages import group_advantages, shaped_reward
from coppice.report import Console, Diagnoses, RunFolder, Stopwatch, rollout_metrics, validation_metrics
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
    metrics: list[dict[str, float]]  # as in metrics.jsonl
    log_dir: Path
    model_path: Path | None  # None when checkpointing is off


def train(setup: Setup, console: Console) -> RunResult:
    folder = RunFolder.create(setup.recipe.config.logger.log_dir, setup.recipe.resolved)
    with setup.environments, reusing_memory():
        return _Run(setup, folder, console).train()


class _Run:
    def __init__(self, setup: Setup, folder: RunFolder, console: Console) -> None:
        self.setup, self.folder, self.console = setup, folder, console
        self.config = config = setup.recipe.config
        self.runtime = LocalRuntime(config, setup.model_config, setup.chat, setup.steps)
        self.collector = Collector(
            self.runtime.generator,
            setup.environments,
            setup.chat,
            config.policy.generation,
            config.grpo.seed,
            console,
        )
        self.held_out = setup.data.validation_prompts(config.grpo.max_val_samples, config.grpo.seed)
        self.diagnoses = Diagnoses()
        self.recent_rewards: dict[str, float] = {}
        self.history: list[dict[str, float]] = []
        self.unscored_steps = 0
        for note in self.runtime.notes:
            console.note(note)

    def train(self) -> RunResult:
        self.console.begin(self.setup.steps)
        if self._validates_at(0):
            self._record(0, self._validate(0))
        for step in range(1, self.setup.steps + 1):
            clock = Stopwatch()
            with clock.time("total_step_time"):
                metrics = self._step(step, clock)
                if self._validates_at(step):
                    metrics |= self._validate(step)
            self._record(step, metrics | clock.metrics("train"))
        return self._finish()

    def _step(self, step: int, clock: Stopwatch) -> dict[str, float]:
        grpo = self.config.grpo
        with clock.time("data_processing"):
            prompts = self.setup.stream.take(step, self.recent_rewards)
        first_id = (step - 1) * grpo.num_prompts_per_step
        groups = self.collector.collect(prompts, grpo.num_generations_per_prompt, "train", first_id, clock)
        advantages = [group_advantages(group, grpo) for group in groups]
        self.folder.log_rollouts(step, "train", groups, advantages)
        rewards = [[shaped_reward(episode, grpo) for episode in group.episodes] for group in groups]
        metrics = rollout_metrics(groups, rewards, advantages)
        self._watch(groups, metrics)
        return metrics | update_policy(self.runtime, groups, advantages, self.config, clock, self.console)

    def _watch(self, groups: list[Group], metrics: dict[str, float]) -> None:
        for message in self.diagnoses.observe(groups, metrics):
            self.console.warn(message)
        for name in dict.fromkeys(group.prompt.dataset for group in groups):
            if (reward := metrics.get(f"train-{name}/reward")) is not None:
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
        return bool(self.held_out) and (
            periodic or (step == self.setup.steps and grpo.val_at_end is not False)
        )

    def _validate(self, step: int) -> dict[str, float]:
        """Every validation draws the same random numbers, so that only the model moves the score."""
        clock, samples = Stopwatch(), self.config.grpo.val_num_generations_per_prompt
        with clock.time("total_validation_time"):
            groups = self.collector.collect(self.held_out, samples, "validation", 0, clock)
        self.folder.log_rollouts(step, "validation", groups)
        self.console.samples(groups, self.config.logger.num_val_samples_to_print)
        return validation_metrics(groups) | clock.metrics("validation")

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self.folder.log_metrics(step, metrics)
        self.history.append({"step": step, **metrics})
        if step:
            self.console.step(step, metrics)
        if "validation/num_prompts" in metrics:
            self.console.validation(step, metrics)

    def _finish(self) -> RunResult:
        if not any(metrics.get("train/num_valid_samples") for metrics in self.history):
            raise RunError(
                "nothing was trained: every reply was unscored, or cut off under grpo.overlong_filtering. "
                f"See `failure` and `stop_reason` in {self.folder.path / 'rollouts.jsonl'}."
            )
        saving, model_path = self.config.checkpointing, None
        if saving.enabled:
            model_path = Path(saving.checkpoint_dir) / f"step_{self.setup.steps}"
            chat = self.setup.chat
            save_model(self.runtime.policy.model.module, chat.tokenizer, chat.stop_token_ids, model_path)
        first, last = self.history[0], self.history[-1]
        before = first.get("validation/accuracy") if first["step"] == 0 else None
        self.console.finish(before, last.get("validation/accuracy"), model_path, self.folder.path)
        return RunResult(self.history, self.folder.path, model_path)
