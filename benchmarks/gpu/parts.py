"""Each part of the benchmark has a process of its own, and a deadline."""

import multiprocessing
import time
import traceback

PART_SECONDS = 200


def alone(deadline: float, function, *arguments) -> dict:
    """Its result from a new process, or under "error" why there is none."""
    if (seconds := min(deadline - time.monotonic(), PART_SECONDS)) <= 0:
        return {"error": "no time was left"}
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else {"error": f"it took over {seconds:.0f} seconds"}
    except EOFError:
        return {"error": "its process died"}
    finally:
        process.kill()
        process.join()


def _send(sender, function, arguments) -> None:
    try:
        sender.send(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        sender.send({"error": repr(error)[:500]})
