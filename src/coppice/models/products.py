"""A model's linear layers, on the fastest matrix products at hand.

On x86 that is mostly oneDNN. torch's default, MKL, leaves AVX-512 unused on AMD processors, and copies the
weights into its own layout at every call, which costs more than the arithmetic when decoding.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from coppice.models.replay import Recording, Table

LINEAR_LAYERS = (nn.Linear, Conv1D)
# The batch size that oneDNN picks a weight layout for. Any size can then use that layout.
TYPICAL_BATCH = 64
# With AVX2, MKL is a tenth faster from about this many rows on, but far slower for a layer as wide as a head.
MANY_ROWS, WIDE = 96, 2**14


def uses_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (device.type == "cpu" and x86 and torch.backends.mkldnn.is_available()):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`. With AVX2, oneDNN takes half as long again as MKL on a weight that is stored transposed."""
    narrow = torch.backends.cpu.get_cpu_capability() == "AVX2"
    plain = narrow and ((len(rows) >= MANY_ROWS and len(weight) < WIDE) or not weight.is_contiguous())
    return (nn.functional.linear if plain else _onednn_linear)(rows, weight, bias)


def _oriented(layer: Any, weight: Tensor) -> Tensor:
    """The layer's weight or its gradient as [outputs, inputs], however the layer stores it."""
    return weight.T if isinstance(layer, Conv1D) else weight


def _shape(layer: Any) -> torch.Size:
    return _oriented(layer, layer.weight).shape


@dataclass(frozen=True)
class Adapter:
    """A layer's `adapter` adds `scale * up @ down` to its weight, unless peft has switched it off."""

    holder: Any  # peft's layer
    scale: float
    dropout: float
    drops_inputs: bool

    @property
    def down(self) -> Tensor:
        """[rank, inputs]"""
        return self.holder.lora_A["default"].weight

    @property
    def up(self) -> Tensor:
        """[outputs, rank]"""
        return self.holder.lora_B["default"].weight


def _adapter(layer: Any) -> Adapter | None:
    adapter = getattr(layer, "adapter", None)
    return adapter if isinstance(adapter, Adapter) and not adapter.holder.disable_adapters else None


def plain_forward(layer: Any, inputs: Tensor) -> Tensor:
    """With torch's own operations. Dropout acts only where a gradient is taken."""
    outputs = type(layer).forward(layer, inputs)
    if (adapter := _adapter(layer)) is None:
        return outputs
    drop = partial(nn.functional.dropout, p=adapter.dropout, training=torch.is_grad_enabled())
    change = (drop(inputs) if adapter.drops_inputs else inputs) @ adapter.down.T @ adapter.up.T
    if adapter.dropout and not adapter.drops_inputs:
        change = change * drop(
            torch.ones_like(change)
        )  # dropout itself refuses a sum that is split over ranks
    return outputs.add(change, alpha=adapter.scale)


def _outputs(inputs: Tensor, table: Table | None, compute: Callable[[Tensor | slice], Tensor]) -> Tensor:
    rows = table.outputs(inputs.flatten(0, -2), compute) if table else compute(slice(None))
    return rows.resize_(*inputs.shape[:-1], rows.shape[-1])  # a model may not change a view in place


class _Adapted(torch.autograd.Function):
    """A frozen layer and its adapter, whose products add into the layer's own results."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, down: Tensor, up: Tensor, layer: Any, table: Table | None
    ) -> Tensor:
        rows, weight, scale = inputs.flatten(0, -2), _oriented(layer, layer.weight), layer.adapter.scale
        narrow = rows @ down.T
        ctx.save_for_backward(inputs, narrow, down, up)
        ctx.scale, ctx.layer = scale, layer
        return _outputs(
            inputs,
            table,
            lambda at: _product(rows[at], weight, layer.bias).addmm_(narrow[at], up.T, alpha=scale),
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, narrow, down, up), rows = ctx.saved_tensors, gradient.flatten(0, -2)
        for_narrow, for_inputs = _onednn_linear(rows, (ctx.scale * up).T.contiguous()), None
        if ctx.needs_input_grad[0]:
            for_inputs = _product(rows, _oriented(ctx.layer, ctx.layer.weight).T).addmm_(for_narrow, down)
            for_inputs = for_inputs.view(inputs.shape)
        for_up = _onednn_linear((ctx.scale * narrow).T.contiguous(), rows.T).T
        return for_inputs, for_narrow.T @ inputs.flatten(0, -2), for_up, None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, table: Table | None
    ) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.layer = layer
        rows, weight = inputs.flatten(0, -2), _oriented(layer, weight).float()
        return _outputs(inputs, table, lambda at: _product(rows[at], weight, bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), layer, rows = ctx.saved_tensors, ctx.layer, gradient.flatten(0, -2)
        for_inputs, for_weight, for_bias = ctx.needs_input_grad[:3]
        if for_weight:
            # Straight into `.grad`: autograd would write a whole new gradient for each pass, then add it.
            if fresh := layer.weight.grad is None:  # a gathered weight has none
                layer.weight.grad = torch.empty_like(layer.weight)
            _oriented(layer, layer.weight.grad).addmm_(rows.T, inputs.flatten(0, -2), beta=1 - fresh)
        return (
            _product(rows, _oriented(layer, layer.weight).T).unflatten(0, gradient.shape[:-1])
            if for_inputs
            else None,
            None,
            rows.sum(0) if for_bias else None,
            None,
            None,
        )


def _training_forward(layer: Any, tables: dict[nn.Module, Table], inputs: Tensor) -> Tensor:
    adapter = _adapter(layer)
    if torch.is_autocast_enabled("cpu") or (adapter and adapter.dropout and torch.is_grad_enabled()):
        return plain_forward(layer, inputs)
    if adapter:
        return _Adapted.apply(inputs, adapter.down, adapter.up, layer, tables.get(layer))
    # A table is for the weight with its adapter.
    table = None if hasattr(layer, "adapter") else tables.get(layer)
    return _Linear.apply(inputs, layer.weight, layer.bias, layer, table)


def _merged(layer: Any) -> Tensor:
    weight, adapter = _oriented(layer, layer.weight), _adapter(layer)
    return weight.float().addmm(adapter.up, adapter.down, alpha=adapter.scale) if adapter else weight


class _Fused:
    """Layers that read one input, such as Q, K and V, as one product with a frozen copy of the weights."""

    def __init__(self, layers: Any, dtype: torch.dtype, recording: Recording | None) -> None:
        self.recording = recording
        weights = [_merged(layer).detach().to(dtype) for layer in layers]
        self.sizes = [len(weight) for weight in weights]
        self.dtype = dtype
        self.weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.bias = None if layers[0].bias is None else torch.cat([x.bias.detach() for x in layers]).to(dtype)
        self.product: Callable[..., Tensor] = nn.functional.linear
        if uses_onednn(self.weight.device, dtype):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), TYPICAL_BATCH)
            self.product = _onednn_linear
        self.inputs: Tensor | None = None
        self.outputs: tuple[Tensor, ...] = ()

    def take(self, newer: "_Fused") -> None:
        self.weight.copy_(newer.weight)
        if self.bias is not None and newer.bias is not None:
            self.bias.copy_(newer.bias)

    def whole(self, inputs: Tensor) -> Tensor:
        rounded = inputs if inputs.dtype == self.dtype else inputs.to(self.dtype)
        outputs = self.product(rounded, self.weight, self.bias)
        if self.recording:
            self.recording.keep(outputs)
        return outputs

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self.inputs:
            self.inputs, self.outputs = inputs, self.whole(inputs).split_with_sizes(self.sizes, -1)
        output = self.outputs[index]
        if index == len(self.sizes) - 1:
            self.inputs, self.outputs = None, ()
        return output


Layers = tuple[Any, ...]  # that read one input
Fused = dict[Layers, Callable[[Tensor], Tensor]]  # each gives their outputs side by side
Copies = dict[nn.Module, _Fused]


class Products:
    """Takes over a model's linear layers. `run` makes one pass, to see which of them share an input."""

    def __init__(self, model: nn.Module, run: Callable[[], object]) -> None:
        by_input: dict[tuple[int, bool], list[nn.Module]] = {}
        inputs_seen = []  # kept alive, so that no two have one id

        def record(layer: Any, arguments: tuple[Tensor, ...]) -> None:
            inputs_seen.append(arguments[0])
            by_input.setdefault((id(arguments[0]), layer.bias is None), []).append(layer)

        layers = [module for module in model.modules() if type(module) in LINEAR_LAYERS]
        hooks = [layer.register_forward_pre_hook(record) for layer in layers]
        run()
        for hook in hooks:
            hook.remove()
        self.siblings: list[Layers] = [*map(tuple, by_input.values())]
        self._recordings: dict[Layers, Recording] = {}
        self.tables: dict[nn.Module, Table] = {}  # clear it before the weights change
        self.own = uses_onednn(next(model.parameters()).device, torch.float32)  # else torch's own run
        if self.own:
            for layer in layers:
                layer.forward = partial(_training_forward, layer, self.tables)
            for table in model.modules():
                if isinstance(table, nn.Embedding):
                    table.sparse = True  # it then adds just the rows it used to its gradient

    def replay(self, tokens: int, budget: int) -> None:
        """From now on the passes after `frozen` reuse its outputs for so many tokens, within `budget` bytes.

        The layers with the widest input come first: their outputs cost the most. The head is never reused.
        """
        sizes = {x: (_shape(x[0])[1], sum(_shape(layer)[0] for layer in x)) for x in self.siblings[:-1]}
        widest = max(inputs for inputs, _ in sizes.values())
        tokens = min(tokens, budget // sum(4 * width for inputs, width in sizes.values() if inputs == widest))
        for layers, (_, width) in sorted(sizes.items(), key=lambda item: -item[1][0]):
            if 0 < 4 * tokens * width <= budget:
                self._recordings[layers] = Recording(tokens, width)
                budget -= 4 * tokens * width

    def shrink(self) -> None:
        """Store in bfloat16 the weights that lose nothing by it. The model can then only be read."""
        for layer in (layer for layers in self.siblings[:-1] for layer in layers):
            if torch.equal(narrow := layer.weight.detach().bfloat16(), layer.weight):
                layer.weight.data = narrow

    @contextmanager
    def frozen(self, dtype: torch.dtype, kept: Copies | None = None) -> Iterator[Fused]:
        """While the weights stand still, use fused and packed copies.

        None outlives the block, except in `kept`. Those are overwritten next time, so their addresses hold.
        """
        before = {layer: layer.forward for layers in self.siblings for layer in layers}
        self.tables.clear()
        wholes: Fused = {}
        try:
            for layers in self.siblings:
                fused = newest = _Fused(layers, dtype, self._recordings.get(layers))
                if kept is not None and (fused := kept.setdefault(layers[0], newest)) is not newest:
                    fused.take(newest)
                wholes[layers] = fused.whole
                for index, layer in enumerate(layers):
                    layer.forward = fused.whole if len(layers) == 1 else partial(fused.part, index)
            yield wholes
        finally:
            for layer, forward in before.items():
                layer.forward = forward
            self._tabulate()

    @torch.no_grad()
    def _tabulate(self) -> None:
        for layers, recording in self._recordings.items():
            if len(outputs := recording.take()):
                parts = outputs.split([_shape(layer)[0] for layer in layers], 1)
                for layer, part in zip(layers, parts, strict=True):
                    self.tables[layer] = Table(part, _merged(layer), layer.bias)
