"""A model as a folder that plain transformers loads, and the proof that it is the same model."""

import pathlib
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from coppice.models.language_model import LanguageModel, StockModel
from coppice.models.loading import quieten
from coppice.models.probe import TOLERANCE
from coppice.models.tree import Path

# Stored checkpoints hold logprobs of these, so they stay as they are.
_PROBE_TOKENS = (1, 7919, 104729, 1299709, 31, 613, 5003, 2)


def save_model(module: Any, tokenizer: Any, stop_token_ids: list[int], folder: pathlib.Path) -> None:
    """The first stop token ends a turn. The base's sampling defaults go, as training did not use them."""
    module.generation_config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=stop_token_ids, pad_token_id=tokenizer.pad_token_id
    )
    if not isinstance(module.config.get_text_config().eos_token_id, list) and stop_token_ids:
        module.config.get_text_config().eos_token_id = stop_token_ids[0]
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def probe(model: LanguageModel) -> list[float]:
    """At each of a few fixed tokens, the logprob of each of them, in float32."""
    tokens = [token % model.vocabulary for token in _PROBE_TOKENS]
    dtype, model.dtype = model.dtype, torch.float32
    try:
        (only,) = model.passes([Path(tokens, range(len(tokens)))], len(tokens))
        return model.head(only.states).log_softmax(-1)[:, tokens].flatten().tolist()
    finally:
        model.dtype = dtype


def probe_gap(folder: pathlib.Path, expected: Sequence[float]) -> float | None:
    """How far plain transformers' model in `folder` is from a probe, if by more than rounding."""
    quieten()
    module = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", trust_remote_code=False
    )
    found = probe(StockModel(module.eval(), torch.float32, ""))
    gap = (torch.tensor(found) - torch.tensor(expected)).abs().max().item()
    return None if gap < TOLERANCE else gap
