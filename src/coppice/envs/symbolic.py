"""The default maths grader: math-verify, behind a few rules that close its gaps. Runs only in workers."""

import logging
import re
from functools import lru_cache
from typing import Any

import math_verify

from coppice.envs.answers import final_answer, without_echo
from coppice.envs.outcome import Fault, Outcome, Score
from coppice.types import Message

# math-verify's timeouts are off, because it reports one as a wrong answer. It would warn about that.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def grade(response: str, answer: str, messages: list[Message]) -> Outcome:
    gold = _read_gold(answer)
    if not gold:
        return Fault("has a gold answer that cannot be read; check the dataset's output_key")
    given = _parse(without_echo(response, messages))
    return Score(float(_equal(gold, given)), str(given[-1]) if given else None)


@lru_cache(maxsize=256)
def _read_gold(answer: str) -> list[Any]:
    return _parse(rf"\boxed{{{final_answer(answer)}}}")


def _parse(text: str) -> list[Any]:
    return math_verify.parse(text, parsing_timeout=None)


def _equal(gold: list[Any], given: list[Any]) -> bool:
    return math_verify.verify(gold, given, timeout_seconds=None)
