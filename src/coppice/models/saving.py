"""A model as a folder that plain transformers loads."""

from pathlib import Path
from typing import Any


def save_model(module: Any, tokenizer: Any, stop_token_ids: list[int], folder: Path) -> None:
    module.generation_config.eos_token_id = stop_token_ids
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
