"""A tool, and sums that are too long to do without it."""

import operator
import random
from typing import Literal

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(a: int, sign: Literal["+", "-", "*"], b: int) -> int:
    """Add, subtract or multiply two whole numbers.

    Args:
        a: The first number.
        sign: The operation.
        b: The second number.
    """
    return _OPERATIONS[sign](a, b)


def sums(seed: int = 42) -> list[dict[str, str]]:
    draw = random.Random(seed)
    terms = [(draw.randrange(10**5), draw.choice("+-*"), draw.randrange(10**4)) for _ in range(1000)]
    return [{"input": "What is {} {} {}?".format(*each), "output": str(calculate(*each))} for each in terms]
