"""Runs a class written for NeMo RL, whose one instance steps a batch. Each batch here is one episode."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from coppice.envs.interface import Game, Host, Step
from coppice.envs.outcome import Fault
from coppice.envs.threads import ThreadCaller
from coppice.types import Message, Prompt


class EnvironmentReturn(NamedTuple):
    """What NeMo RL's `step` returns. Each field has an item for each episode of the batch."""

    observations: Any
    metadata: Any  # None keeps the old
    next_stop_strings: Any
    rewards: Any  # or a mapping from `reward/NAME` to such a field
    terminateds: Any
    answers: Any = None


class BatchedHost(Host):
    def __init__(self, kind: type, config: dict[str, Any]) -> None:
        self._kind, self._config = kind, config
        self.instance: Any = None

    async def start(self, caller: ThreadCaller) -> Fault | None:
        await super().start(caller)
        config = [] if self._kind.__init__ is object.__init__ else [deepcopy(self._config)]  # type: ignore[misc]
        return await caller.run(partial(self._kind, *config), partial(setattr, self, "instance"))

    def open(self, prompt: Prompt, seed: int) -> Game:
        return _BatchedGame(self, prompt)

    async def close(self) -> Fault | None:
        instance, self.instance = self.instance, None
        close = getattr(instance, "shutdown", None) or getattr(instance, "close", None)
        return await self.caller.run(close, lambda _: None, seat=nullcontext()) if close else None


class _BatchedGame(Game):
    def __init__(self, host: BatchedHost, prompt: Prompt) -> None:
        self._host, self._prompt = host, prompt

    async def reset(self) -> Step | Fault:
        row = self._prompt.columns
        self._metadata = deepcopy(row.get("extra_env_info") or {"ground_truth": self._prompt.answer})
        return Step(stop_strings=row.get("stop_strings") or ())

    async def step(self, messages: list[Message], text: str) -> Step | Fault:
        bound = partial(self._host.instance.step, [deepcopy(messages)], [self._metadata])
        return await self._host.caller.run(bound, self._read)

    def _read(self, returned: Any) -> Step | Fault:
        try:
            fields = EnvironmentReturn(*returned)
            [observation], [done] = fields.observations, fields.terminateds
            metadata, stops, answer = map(_only, (fields.metadata, fields.next_stop_strings, fields.answers))
            if isinstance(fields.rewards, Mapping):
                reward = {name.removeprefix("reward/"): _only(each) for name, each in fields.rewards.items()}
            else:
                reward = _only(fields.rewards)
        except (TypeError, ValueError):
            return Fault("should return an EnvironmentReturn with one item in each field for each episode")
        if metadata is not None:
            self._metadata = metadata
        return Step(None if done else [observation], reward, bool(done), stops or (), answer)


def _only(field: Any) -> Any:
    [item] = [None] if field is None else field
    return item
