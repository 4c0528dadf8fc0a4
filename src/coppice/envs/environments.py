"""A run's environments, scoring in the background while the generator works."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol, Self

from coppice.config.env import EnvConfig
from coppice.envs.background import BackgroundLoop
from coppice.envs.outcome import Fault, Outcome
from coppice.envs.processes import ProcessCaller
from coppice.envs.rewards import Reward, load_rewards
from coppice.envs.threads import ThreadCaller
from coppice.errors import InputError, Problem
from coppice.types import Feedback, Message, Prompt


class Env(Protocol):
    """One episode's counterpart."""

    async def step(self, messages: list[Message]) -> Feedback:
        """Judge the conversation so far, which ends with the policy's reply."""


class Caller(Protocol):
    """Somewhere to run reward functions under a deadline."""

    async def call(self, reward: Reward, arguments: Mapping[str, Any]) -> Outcome: ...


@dataclass(frozen=True)
class RewardEnv:
    """An episode of one turn, worth the weighted sum of some functions."""

    prompt: Prompt
    rewards: list[tuple[Reward, Caller]]

    async def step(self, messages: list[Message]) -> Feedback:
        offered = {
            "response": messages[-1]["content"],
            "messages": messages,
            "answer": self.prompt.answer,
            "row": dict(self.prompt.columns),
        }
        outcomes = await asyncio.gather(*(_call(*pair, offered) for pair in self.rewards))
        total, parts, extracted, failures = 0.0, {}, None, []
        for (reward, _), outcome in zip(self.rewards, outcomes, strict=True):
            if isinstance(outcome, Fault):
                where = f"row {self.prompt.row} of {self.prompt.dataset}"
                failures.append(f"reward {reward.name}, {where}: {outcome.explain(messages)}")
            else:
                total += reward.weight * outcome.value
                parts[reward.name] = outcome.value
                extracted = extracted or outcome.extracted
        return Feedback(None if failures else total, parts, extracted, "; ".join(failures) or None)


async def _call(reward: Reward, caller: Caller, offered: Mapping[str, Any]) -> Outcome:
    if reward.needs_answer and offered["answer"] is None:
        return Fault("needs a gold answer, and the row has none; set the dataset's output_key")
    try:
        return await caller.call(
            reward, {key: offered[key] for key in reward.asks if offered[key] is not None}
        )
    except Exception as error:  # such as a row that cannot be copied, or no room for another process
        return Fault(f"could not be called: {type(error).__name__}", str(error))


class Environments:
    """Every environment of a run, by name. Making one checks the rewards; entering it starts the workers.

    `rewards` holds the functions passed from Python, for the blocks whose reward is `FROM_PYTHON`.
    """

    def __init__(
        self, blocks: Mapping[str, EnvConfig], rewards: Mapping[str, Any] = MappingProxyType({})
    ) -> None:
        self._blocks = blocks
        self._rewards: dict[str, list[Reward]] = {}
        self._running: dict[str, list[tuple[Reward, Caller]]] = {}
        self._exits = ExitStack()
        problems: list[Problem] = []
        for name, block in blocks.items():
            try:
                self._rewards[name] = load_rewards(f"env.{name}.reward", block, rewards.get(name))
            except InputError as error:
                problems += error.problems
        if problems:
            raise InputError(problems)

    def needs_answer(self, env_name: str) -> bool:
        """Whether rows must have a gold answer to be scored."""
        return any(reward.needs_answer for reward in self._rewards[env_name])

    def rewards(self, env_name: str) -> list[Reward]:
        return self._rewards[env_name]

    def submit(self, prompt: Prompt, messages: list[Message]) -> Future[Feedback]:
        """Score the reply that ends `messages`. Whatever goes wrong comes back as `Feedback.failure`."""
        if not self._running:
            raise RuntimeError("Environments.submit works only inside its `with` block")
        env: Env = RewardEnv(prompt, self._running[prompt.env_name])
        return self._loop.submit(env.step(list(messages)))

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            # User coroutines get a loop of their own, so that one that blocks cannot stop the deadlines.
            user_loop = exits.enter_context(BackgroundLoop("coppice-async-rewards"))
            pools = exits.enter_context(ExitStack())  # closed once nothing is left to call them
            self._loop = exits.enter_context(BackgroundLoop("coppice-rewards"))
            exits.callback(self._running.clear)
            for name, rewards in self._rewards.items():
                block = self._blocks[name]
                specs = [reward.function for reward in rewards if isinstance(reward.function, str)]
                threads, processes = ThreadCaller(block, user_loop), ProcessCaller(block, specs)
                if specs:
                    pools.callback(processes.close)
                    self._loop.submit(processes.start()).result()
                self._running[name] = [
                    (reward, processes if isinstance(reward.function, str) else threads) for reward in rewards
                ]
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
