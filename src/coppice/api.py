"""What the commands do, as functions. Heavy libraries are imported only once the recipe has passed."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coppice.config import Recipe, load_recipe
from coppice.config.env import FROM_PYTHON
from coppice.errors import InputError

if TYPE_CHECKING:
    from coppice.algorithms.rl import RunResult
    from coppice.algorithms.setup import Setup

PYTHON_ENV = "python"


def run(
    recipe: str | Path = "grpo",
    *,
    model: str | Path | None = None,
    train: Any = None,
    validation: Any = None,
    reward: Any = None,
    overrides: Sequence[str] = (),
) -> "RunResult":
    """Train. Raises `InputError`, before any weights load, if the recipe or the data is bad.

    Args:
        recipe: A YAML file, or the name of a bundled recipe.
        model: Stands for `policy.model_name`.
        train: Rows or a `datasets.Dataset`, in place of the recipe's training data.
        validation: The same for validation.
        reward: A function, or a list of functions and `(function, weight)` pairs. It scores every dataset
            that has no `env_name` of its own.
        overrides: As on the command line, such as `"grpo.max_num_steps=100"`.
    """
    loaded = _load(recipe, model, reward, overrides)
    setup = _prepare(loaded, train, validation, reward)

    from coppice.algorithms import rl
    from coppice.report import Console
    from coppice.report.check import describe_ignored

    with Console() as console:
        if loaded.ignored:
            console.note(describe_ignored(loaded.ignored))
        for note in setup.data.notes:
            console.note(note)
        return rl.train(setup, console)


def check(
    recipe: str | Path = "grpo",
    *,
    model: str | Path | None = None,
    train: Any = None,
    validation: Any = None,
    reward: Any = None,
    overrides: Sequence[str] = (),
    config_only: bool = False,
) -> dict[str, Any]:
    """What `run` would do with these arguments, or all that is wrong with them. Loads no weights.

    With `config_only`, reads nothing but the recipe.
    """
    found: dict[str, Any] = {"ok": True, "errors": [], "ignored": [], "config": None, "resources": None}
    try:
        loaded = _load(recipe, model, reward, overrides)
        devices = loaded.config.cluster.model_dump()
        resources = {"train": devices, "generation": devices, "reward_model": dict.fromkeys(devices, 0)}
        found |= {"ignored": loaded.ignored, "config": loaded.resolved, "resources": resources}
        if not config_only:
            from coppice.algorithms.inspection import inspect

            found |= inspect(_prepare(loaded, train, validation, reward))
    except InputError as error:
        found |= {"ok": False, "errors": [asdict(problem) for problem in error.problems]}
    return found


def _load(recipe: str | Path, model: str | Path | None, reward: Any, overrides: Sequence[str]) -> Recipe:
    if isinstance(overrides, str):
        raise InputError.at("overrides", 'should be a list, such as ["grpo.max_num_steps=100"].')
    patch: dict[str, Any] = {}
    if model is not None:
        patch["policy"] = {"model_name": str(model)}
    if reward is not None:
        patch |= {"data": {"default": {"env_name": PYTHON_ENV}}, "env": {PYTHON_ENV: {"reward": FROM_PYTHON}}}
    return load_recipe(recipe, overrides, patch)


def _prepare(recipe: Recipe, train: Any, validation: Any, reward: Any) -> "Setup":
    from coppice.algorithms.setup import prepare

    return prepare(recipe, train, validation, {} if reward is None else {PYTHON_ENV: reward})
