from textwrap import dedent

import pytest

from coppice.config import load_recipe
from coppice.errors import InputError


@pytest.fixture
def write(tmp_path):
    """Writes a recipe file and returns its path."""

    def write(text, name="recipe.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return path

    return write


@pytest.fixture
def problems():
    """Loads a recipe that must fail, and returns its messages by key."""

    def problems(recipe, *overrides):
        with pytest.raises(InputError) as caught:
            load_recipe(recipe, overrides)
        found = {}
        for problem in caught.value.problems:
            found[problem.key] = found.get(problem.key, "") + problem.message
        return found

    return problems
