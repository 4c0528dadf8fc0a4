"""Each part of the benchmark has a process of its own, and a deadline."""

import signal
import time
import traceback

from benchmarks import host

PART_SECONDS = 200


def alone(deadline: float, function, *arguments) -> dict:
    """Its result from a new process, or under "error" why there is none."""
    start = time.monotonic()
    if (seconds := min(deadline - start, PART_SECONDS)) <= 0:
        return {"error": "no time was left"}
    try:
        return host.alone(_until, start + seconds, function, *arguments)
    except Exception as error:
        traceback.print_exc()
        late = time.monotonic() - start >= seconds
        return {"error": f"it took over {seconds:.0f} seconds" if late else repr(error)[:500]}


def _until(deadline: float, function, *arguments):
    """An unhandled alarm ends the process, even within a kernel."""
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
    return function(*arguments)
