"""Runs a run's logged rollouts through its rewards as they are now."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coppice.config import Config
from coppice.envs import Environments
from coppice.errors import InputError
from coppice.report import Console
from coppice.report.flips import Rescored
from coppice.report.history import Record, count_rollouts, read_rollouts
from coppice.report.pictures import has_shrunk, with_pictures
from coppice.types import Feedback, Prompt

if TYPE_CHECKING:  # most rewards need no data, and loading it takes seconds
    from coppice.data import Data

IN_FLIGHT = 256  # episodes


def rescore(
    folder: Path, config: Config, reward: Any, rows: tuple[Any, Any], new_data: bool, console: Console
) -> Rescored:
    """The logged gold answers are used, unless there is `new_data` or a reward needs what the log lacks.

    `reward` and `rows`, for training and validation, are what Python passed in place of the recipe's.
    """
    blocks = {name: x.model_copy(update={"tools": None}) for name, x in config.env.items() if not x.env_class}
    environments = Environments(blocks, dict.fromkeys(blocks, reward))
    asked = {argument for name in blocks for part in environments.rewards(name) for argument in part.asks}
    result = Rescored(folder)

    @cache
    def data() -> "Data":
        from coppice.data import Chat, build_data

        return build_data(
            config, Chat.load(config.policy.tokenizer, False), train=rows[0], validation=rows[1]
        )

    @lru_cache(maxsize=1)  # a group's episodes are neighbours
    def find(split: str, dataset: str, row: int) -> Prompt | None:
        sets = data().train if split == "train" else data().validation
        return next((rows.find(row) for rows in sets if rows.name == dataset), None)

    def needs_data(record: Record) -> bool:
        if new_data or "row" in asked or record.env not in config.env:
            return True
        opening = takewhile(lambda message: message.get("role") != "assistant", record.messages)
        return "messages" in asked and has_shrunk(with_pictures(list(opening), folder))

    def grading() -> Iterator[tuple[Record, Prompt, Future[Feedback]]]:
        for _, x in read_rollouts(folder):
            logged = Prompt(x.dataset, x.row, [], [], x.answer, {}, x.env or "")
            prompt = find(x.split, x.dataset, x.row) if needs_data(x) else logged
            if prompt is None or (obstacle := _obstacle(x, prompt, config)):
                result.skipped[obstacle if prompt else "the data no longer has their rows"] += 1
                continue
            messages = [*prompt.messages, *with_pictures(x.messages[len(prompt.messages) :], folder)]
            yield x, prompt, environments.open(prompt, 0).finish(messages)

    if config.reward_models:
        console.warn("Reward models are not run again. Their part of each reward stays as it was logged.")
    console.phase("scoring", count_rollouts(folder))
    with environments:
        verdicts = grading()
        while some := list(islice(verdicts, IN_FLIGHT)):
            for record, prompt, verdict in some:
                now = verdict.result()  # it has its own deadline
                if now.reward is not None and config.env[prompt.env_name].reward_model:
                    now = replace(now, reward=now.reward + (record.rewards["reward_model"] or 0.0))
                result.add(record, prompt.answer, now)
            console.advance(len(some))
    if not result.total:
        why = ", or ".join(result.skipped) or "it has logged none"
        raise InputError.at("", f"no rollout of {folder} can be scored again: {why}.")
    return result


def _obstacle(record: Record, prompt: Prompt, config: Config) -> str:
    block, opening = config.env[prompt.env_name], record.messages[: len(prompt.messages)]
    if block.env_class:
        return "their environment scored them as they were played"
    if [x.get("content") for x in opening] != [x.get("content") for x in prompt.messages]:
        return "their rows now give other prompts"
    if block.reward_model and "reward_model" not in record.rewards:
        return "the log has no score from their reward model"
    if record.failure and not record.failure.startswith("reward "):
        return "they failed before they reached a reward"
    return ""
