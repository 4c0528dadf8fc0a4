"""All of a run that can be checked before any weights are loaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from coppice.config import Recipe
from coppice.config.env import FROM_PYTHON
from coppice.data import Chat, Data, PromptStream, build_data
from coppice.envs import Environments
from coppice.errors import InputError, Problem
from coppice.models.loading import check_fit, read_model_config


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    model_config: Any
    chat: Chat
    data: Data
    stream: PromptStream
    environments: Environments
    steps: int  # the lower of the recipe's step limit and what its epochs allow


def prepare(recipe: Recipe, train: Any, validation: Any, rewards: Mapping[str, Any]) -> Setup:
    """`train`, `validation` and `rewards` are what Python passed in place of the recipe's."""
    config = recipe.config
    problems: list[Problem] = []
    with _noting(problems):
        environments = Environments(config.env, rewards)
    with _noting(problems):
        model_config = read_model_config(config.policy)
        chat = Chat.load(config.policy.tokenizer)
        with _noting(problems):
            check_fit(config.policy, model_config, chat.tokenizer)
        data = build_data(config, chat, train=train, validation=validation)
        stream = PromptStream(data, config)
    if problems := problems or list(_mismatches(recipe, data, environments)):
        raise InputError(problems)
    steps = min(config.grpo.max_num_steps, stream.steps or config.grpo.max_num_steps)
    return Setup(recipe, model_config, chat, data, stream, environments, steps)


@contextmanager
def _noting(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems += error.problems


def _mismatches(recipe: Recipe, data: Data, environments: Environments) -> Iterator[Problem]:
    sets = data.train + data.validation
    for rows in sets:
        if environments.needs_answer(rows.env_name) and not rows.has_answers:
            message = f"{rows.unanswered}: no gold answer, which env.{rows.env_name} needs. Set output_key."
            yield Problem(rows.entry.key, message)
    if recipe.config.grpo.asks_for_validation and not data.validation:
        message = (
            "the recipe turns validation on, but has no data for it. Set this or split_validation_size, "
            "or set grpo.val_period=0 grpo.val_at_start=false grpo.val_at_end=false."
        )
        yield Problem("data.validation", message)
    for name, block in recipe.config.env.items():
        passed = any(part.function == FROM_PYTHON for part in block.reward or ())
        if passed and all(rows.env_name != name for rows in sets):
            yield Problem(
                "reward", "would score nothing, as every dataset has an env_name. Remove one of them."
            )
