"""The program that a worker process runs: import the reward functions, then answer calls one at a time."""

import asyncio
import ctypes
import faulthandler
import inspect
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from coppice.config.imports import import_object
from coppice.envs.outcome import Fault, Outcome, outcome_of

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5.0


def serve(pipe: Connection) -> None:
    specs, sources, deadline = pipe.recv()
    try:
        functions = {spec: import_object(spec, "", sources) for spec in specs}
    except Exception as error:
        pipe.send(Fault("failed to import", str(error)))
        return
    pipe.send(None)
    with open(os.devnull, "w") as nowhere:
        while True:
            spec, arguments = pipe.recv()
            # If the run is killed, nobody else enforces the deadline. This watchdog needs no GIL.
            faulthandler.dump_traceback_later(deadline + _GRACE_SECONDS, exit=True, file=nowhere)
            outcome = _call(functions[spec], arguments)
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()  # workers end by a kill, which would lose what the function printed
            pipe.send(outcome)


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Outcome:
    try:
        returned = function(**arguments)
        return outcome_of(asyncio.run(returned) if inspect.iscoroutine(returned) else returned)
    except (Exception, SystemExit) as error:
        return Fault.raised(error)


if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to all, and the run decides
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError):  # the run is over
        serve(Connection(descriptor))
