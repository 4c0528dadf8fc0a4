"""One-step arithmetic word problems, made on the spot. The two splits have no sum in common."""

import random
from collections.abc import Iterator

_NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena")
_THINGS = ("apples", "books", "coins", "stamps", "pencils", "shells", "marbles", "cards")
_STORIES = {
    "+": (
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "{name} has {a} red {things} and {b} blue {things}. How many {things} is that in total?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have left?",
    ),
    "*": (
        "{name} has {a} boxes with {b} {things} in each. How many {things} is that in total?",
        "{name} buys {a} bags of {b} {things} each. How many {things} does {name} buy?",
    ),
}
_STORIES_PER_SUM = 4
_HELD_OUT_EVERY = 5


def rows(split: str) -> list[dict[str, str]]:
    """The `train` or `validation` rows, the same at every call."""
    draw, made = random.Random(0), []
    for sign, a, b, answer in _sums():
        # a + b and b + a are one fact, so they fall on the same side.
        held_out = random.Random(f"{sign} {min(a, b)} {max(a, b)}").randrange(_HELD_OUT_EVERY) == 0
        for _ in range(_STORIES_PER_SUM):
            story = draw.choice(_STORIES[sign])
            question = story.format(name=draw.choice(_NAMES), things=draw.choice(_THINGS), a=a, b=b)
            if held_out == (split == "validation"):
                made.append({"input": question, "output": str(answer)})
    return made


def _sums() -> Iterator[tuple[str, int, int, int]]:
    for a in range(2, 13):
        for b in range(2, 10):
            yield "+", a, b, a + b
            yield "-", a + b, b, a
            yield "*", a, b, a * b
