from functools import cache
from pathlib import Path

import pytest

from tests.tiny import save_tiny_model

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data sets and recipes in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Folder of a random two-layer Llama with a byte-level tokenizer and a ChatML template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Family name -> the folder of its tiny model."""
    return cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family))
