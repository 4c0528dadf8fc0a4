"""Calls reward functions in this process: async ones, and objects that a worker could not import."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any, cast

from coppice.config.env import EnvConfig
from coppice.envs.background import BackgroundLoop
from coppice.envs.outcome import Fault, Outcome, outcome_of
from coppice.envs.rewards import Reward, is_async
from coppice.envs.seats import Seats


class ThreadCaller:
    """Runs a plain function in a thread, and a coroutine on `user_loop`."""

    def __init__(self, block: EnvConfig, user_loop: BackgroundLoop) -> None:
        self._deadline = block.deadline
        self._user_loop = user_loop
        self._threads = Seats(object, block.num_workers)
        self._coroutines = asyncio.Semaphore(block.num_workers)

    async def call(self, reward: Reward, arguments: Mapping[str, Any]) -> Outcome:
        function = cast(Callable[..., Any], reward.function)
        # Each call gets its own copy: the same row and prompt messages serve every reply of a group.
        bound = partial(function, **deepcopy(arguments))
        try:
            if is_async(function):
                return await self._on_user_loop(bound)
            async with self._threads.borrow(), asyncio.timeout(self._deadline):
                result = await _in_thread(bound)
            if inspect.isawaitable(result):  # as from a lambda around an async function
                return await self._on_user_loop(lambda: result)
            return result
        except TimeoutError:
            return Fault.late(self._deadline)

    async def _on_user_loop(self, start: Callable[[], Awaitable[Any]]) -> Outcome:
        async def run() -> Outcome:
            try:
                return outcome_of(await start())
            except BaseException as error:  # SystemExit would stop the loop
                return Fault.raised(error)

        async with self._coroutines, asyncio.timeout(self._deadline):
            return await asyncio.wrap_future(self._user_loop.submit(run()))


async def _in_thread(function: Callable[[], Any]) -> Outcome | Awaitable[Any]:
    """A daemon thread for each call, because an executor would wait at exit for one that is stuck."""
    result: Future[Outcome | Awaitable[Any]] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            returned = function()
            result.set_result(returned if inspect.isawaitable(returned) else outcome_of(returned))
        except BaseException as error:
            if not result.done():
                result.set_result(Fault.raised(error))

    thread = threading.Thread(target=run, name="coppice-reward", daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        if thread.ident and not result.done():
            # Left to spin, an endless loop would fight the generator for the interpreter all run long.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
            )
