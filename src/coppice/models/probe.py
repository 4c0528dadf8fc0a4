"""Decides, by trying it, whether a model gives its own results on trees."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from coppice.models.attention import IMPLEMENTATION
from coppice.models.language_model import LanguageModel, StockModel, TreeModel
from coppice.models.tree import TRUNK_SAVING, Path

TOLERANCE = 2e-3  # on float32 logprobs, where rounding gives about 1e-4 in a deep model
PROBE_WINDOW = 5
TAIL = 4


def wrap(module: Any, dtype: torch.dtype, max_length: int) -> LanguageModel:
    """The fast form of a model that has eager attention, or its stock form with the reason."""
    reason = _known_obstacle(module.config.get_text_config(), max_length) or _mismatch(module)
    if reason is None:
        return TreeModel(module, dtype)
    module.set_attn_implementation("eager")
    return StockModel(module, dtype, reason)


def _known_obstacle(config: Any, max_length: int) -> str | None:
    """What would show only in sequences longer than the probe's."""
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        switch = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        if max_length > switch:
            return (
                f"its positions are encoded differently once any sequence of a batch passes {switch} tokens"
            )
    return None


@torch.no_grad()
def _mismatch(module: Any) -> str | None:
    """Compare three branches of a held trunk, two of them in one pass, with the stock forward."""
    stock = StockModel(module, torch.float32, "")
    seeded = torch.Generator().manual_seed(0)
    trunk, *tails = torch.randint(stock.vocabulary, (TRUNK_SAVING + 3 * TAIL,), generator=seeded).split(
        [TRUNK_SAVING, TAIL, TAIL, TAIL]
    )
    paths = [Path(trunk.tolist() + tail.tolist(), range(TRUNK_SAVING, TRUNK_SAVING + TAIL)) for tail in tails]
    with _narrow_windows(module):
        expected = torch.stack([stock.outputs(each.states) for each in stock.passes(paths, 1)])
        try:
            module.set_attn_implementation(IMPLEMENTATION)
            fast = TreeModel(module, torch.float32)
            gap = max(
                (fast.outputs(each.states) - expected[each.indices].flatten(0, 1)).abs().max().item()
                for each in fast.passes(paths, TRUNK_SAVING + 2 * TAIL)
            )
        except Exception as error:  # an architecture that does not fit can fail in any way
            return str(error) if isinstance(error, NotImplementedError) else f"it raised {error!r} on a tree"
    return None if gap < TOLERANCE else f"its logprobs on a tree differ from its own by {gap:.2g}"


@contextmanager
def _narrow_windows(module: Any) -> Iterator[None]:
    """Shrink sliding windows, so that a short probe reaches past them."""
    holders = [module.config.get_text_config(), *module.modules()]
    windows = [
        (holder, holder.sliding_window) for holder in holders if getattr(holder, "sliding_window", None)
    ]
    for holder, _ in windows:
        holder.sliding_window = PROBE_WINDOW
    try:
        yield
    finally:
        for holder, window in windows:
            holder.sliding_window = window
