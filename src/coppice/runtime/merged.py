"""A policy's weights as a checkpoint of it would hold them, adapters merged, a few layers at a time."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from coppice.train.gathering import buckets, whole
from coppice.train.links import Broadcast

_WRAPPERS = (".base_layer.", ".modules_to_save.default.")
_UNUSED = (".lora_A.", ".lora_B.", ".original_module.")


def merged_weights(module: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Tied weights come once. For a sharded model, every rank has to read to the end."""
    for bucket in _merged_buckets(module, device):
        yield from bucket.items()


def _merged_buckets(module: Any, device: torch.device) -> Iterator[dict[str, Tensor]]:
    names: dict[Tensor, str] = {}
    stored = module.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in module.named_buffers() if name in stored]
    for name, tensor in (*module.named_parameters(remove_duplicate=False), *buffers):
        if not any(part in name for part in _UNUSED):
            names.setdefault(tensor, name.replace(_WRAPPERS[0], ".").replace(_WRAPPERS[1], "."))
    tensors = {name: tensor for tensor, name in names.items()}
    adapted = {layer.weight: layer for layer in module.modules() if "adapter" in vars(layer)}

    def merged(tensor: Tensor) -> Tensor:
        if (layer := adapted.get(tensor)) is None:
            return whole(tensor, device)
        change = whole(layer.adapter.up, device) @ whole(layer.adapter.down, device)
        return whole(tensor, device).add(
            change.T if isinstance(layer, Conv1D) else change, alpha=layer.adapter.scale
        )

    for bucket in buckets(tensors):
        yield revert_weight_conversion(module, {name: merged(tensors[name]) for name in bucket})


def send_merged(module: Any, device: torch.device, link: Broadcast | None) -> bool:
    """Every rank gathers, to the end, even if a sampler is lost on the way. Returns whether all was sent."""
    for bucket in _merged_buckets(module, device):
        link = link and _sent(link, bucket, device)
    return bool(link and _sent(link, {}, device))


def _sent(link: Broadcast, bucket: dict[str, Tensor], device: torch.device) -> Broadcast | None:
    """The receiver has no model to read names and shapes from, so they go first."""
    shapes = json.dumps({name: tensor.shape for name, tensor in bucket.items()}).encode()
    parts = [torch.tensor([len(shapes)]), torch.frombuffer(bytearray(shapes), dtype=torch.uint8)]
    parts += [torch.cat([tensor.float().flatten() for tensor in bucket.values()])] if bucket else []
    with suppress(RuntimeError):
        for part in parts:
            link.share(part.to(device))
        return link
    return None


def receive_merged(link: Broadcast, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Raises ConnectionError if the link is lost."""

    def received(size: int, dtype: torch.dtype) -> Tensor:
        flat = torch.empty(size, dtype=dtype, device=device)
        try:
            link.share(flat)
        except RuntimeError as error:
            raise ConnectionError from error
        return flat

    while shapes := json.loads(bytes(received(int(received(1, torch.long)), torch.uint8).tolist())):
        sizes = [math.prod(shape) for shape in shapes.values()]
        for (name, shape), part in zip(
            shapes.items(), received(sum(sizes), torch.float32).split(sizes), strict=True
        ):
            yield name, part.view(shape)
