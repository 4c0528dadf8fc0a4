"""One-step arithmetic questions, made on the spot. The two splits have no sum in common."""

import random
from collections.abc import Iterator

_WORDS = {"+": "plus", "-": "minus", "*": "times"}
_QUESTIONS = ("What is {a} {sign} {b}?", "What is {a} {word} {b}?", "How much is {a} {word} {b}?")
_HELD_OUT_EVERY = 5


def rows(split: str) -> list[dict[str, str]]:
    """The `train` or `validation` rows, the same at every call."""
    made = []
    for sign, a, b, answer in _sums():
        # a + b and b + a are one fact, so they fall on the same side.
        held_out = random.Random(f"{sign} {min(a, b)} {max(a, b)}").randrange(_HELD_OUT_EVERY) == 0
        if held_out == (split == "validation"):
            questions = (text.format(a=a, b=b, sign=sign, word=_WORDS[sign]) for text in _QUESTIONS)
            made += [{"input": question, "output": str(answer)} for question in questions]
    return made


def _sums() -> Iterator[tuple[str, int, int, int]]:
    for a in range(2, 13):
        for b in range(2, 10):
            yield "+", a, b, a + b
            yield "-", a + b, b, a
            yield "*", a, b, a * b
