"""A transformers model as passes over paths: on trees where it can be, else with its stock forward."""

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from coppice.models.activations import lean_activations
from coppice.models.attention import Attention, KeysValues, TreeAttention
from coppice.models.products import Products
from coppice.models.tree import Path, Trunk, build_tree, plan_passes


@dataclass(frozen=True)
class Pass:
    """The result of one forward pass."""

    indices: list[int]  # the paths that it finished
    states: Tensor  # [wanted positions of those paths in turn, width]: the input of `LanguageModel.head`
    keys_values: KeysValues = field(default_factory=dict)
    offsets: Sequence[np.ndarray] = ()  # where each path's tokens lie in `keys_values`


def is_scorer(architecture: str) -> bool:
    return architecture.endswith("ForSequenceClassification")


def saved_as_scorer(config: Any) -> bool:
    return any(map(is_scorer, config.architectures or ()))


def layers_of(module: Any) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


class LanguageModel(ABC):
    """Weights are float32; `dtype` is what the products are computed in."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.module = module
        self.dtype = dtype
        self.device: torch.device = module.device
        self.vocabulary: int = module.config.get_text_config().vocab_size
        self.checkpointing = False
        self.trunks = True  # whether passes may share a held beginning
        self.around: Callable[[Callable[[], Any]], Any] = (
            operator.call
        )  # runs a pass and its head, if sharded
        self.context: Any = None  # the mesh of the ranks that share a pass's tokens
        self.scores = is_scorer(type(module).__name__)  # its head gives one number, in place of logits
        self.adapters: Any = None  # peft's model around `module`, under LoRA

    @abstractmethod
    def passes(self, paths: Sequence[Path], budget: int, together: int = 1) -> Iterator[Pass]:
        """Cover the paths in passes of about `budget` tokens. To train, run each one's backward in turn.

        Each run of `together` paths, such as a pair, is finished by a single pass.
        """

    @abstractmethod
    def count_passes(self, paths: Sequence[Path], budget: int, together: int = 1) -> int:
        """How many there would be, with no trunks."""

    @abstractmethod
    def head(self, states: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary] logits, or [tokens, 1] scores."""

    def outputs(self, states: Tensor) -> Tensor:
        """Logprobs or scores: what two ways of running a model have to agree on."""
        return self.head(states) if self.scores else self.head(states).log_softmax(-1)

    def checkpoint_activations(self) -> None:
        """From now on keep only each layer's input, and run the layer again in the backward pass."""
        self.checkpointing = True
        for layer in layers_of(self.module):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def allocate_gradients(self) -> None:
        """Layers add into these. Made now, they do not lie among the activations and split their memory."""
        for parameter in self.module.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def tensor(self, integers: Any) -> Tensor:
        return torch.as_tensor(integers, dtype=torch.long, device=self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


class StockModel(LanguageModel):
    """The model's own forward, one sequence at a time. Right for any architecture, and slow."""

    def __init__(self, module: Any, dtype: torch.dtype, reason: str) -> None:
        super().__init__(module, dtype)
        self.reason = reason
        self.arguments = inspect.signature(module.forward).parameters

    def passes(self, paths: Sequence[Path], budget: int, together: int = 1) -> Iterator[Pass]:
        for first in range(0, len(paths), together):
            indices = list(range(first, first + together))
            yield Pass(indices, torch.cat([self._wanted(paths[index]) for index in indices]))

    def count_passes(self, paths: Sequence[Path], budget: int, together: int = 1) -> int:
        return len(paths) // together

    def _wanted(self, path: Path) -> Tensor:
        tokens, from_end = self.tensor([path.tokens]), self.tensor(path.wanted) - len(path.tokens)
        if not self.scores:
            return self.forward(tokens, len(path.tokens) - path.wanted[0], use_cache=False).logits[
                0, from_end
            ]
        with self.autocast():
            states = self.module.base_model(input_ids=tokens, use_cache=False).last_hidden_state
            return self.module.score(states[0, from_end])

    def head(self, states: Tensor) -> Tensor:
        return states

    def forward(self, tokens: Tensor, tail: int, **arguments: Any) -> Any:
        """The stock output, with logits for at least the last `tail` positions."""
        if "logits_to_keep" in self.arguments:
            arguments["logits_to_keep"] = tail
        with self.autocast():
            return self.module(input_ids=tokens, **arguments)


class TreeModel(LanguageModel):
    """The model's backbone on flat tokens, with Coppice's attention and products."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        super().__init__(module, dtype)
        self.backbone = module.base_model
        self.output_layer = module.score if self.scores else module.get_output_embeddings()
        sample = [Path([0, 0], [1])]
        with torch.no_grad():
            self.products = Products(module, lambda: self.head(next(self.passes(sample, 2)).states))
            layers = next(self.passes(sample, 2, keep=True)).keys_values.values()
        self.cache_bytes_per_token = sum(key.nbytes + value.nbytes for key, value in layers) // 2

    def passes(
        self, paths: Sequence[Path], budget: int, together: int = 1, keep: bool = False
    ) -> Iterator[Pass]:
        """With `keep`, each pass also returns its keys and values."""

        def walk(plan: list[Trunk | list[int]], past: KeysValues, held: int) -> Iterator[Pass]:
            for piece in plan:
                if isinstance(piece, Trunk):
                    attention = TreeAttention(build_tree([piece.tokens], held), past, True, self.device)
                    self._forward_tree(attention)
                    # Branches add their gradients to detached copies, and the trunk's backward runs once.
                    leaves = {
                        layer: (_leaf(key), _leaf(value)) for layer, (key, value) in attention.kept.items()
                    }
                    yield from walk(piece.branches, leaves, len(piece.tokens))
                    _backward_through(attention.kept, leaves)
                else:
                    tree = build_tree([paths[index].tokens for index in piece], held)
                    attention = TreeAttention(tree, past, keep, self.device)
                    wanted = [
                        at[list(paths[index].wanted)] for index, at in zip(piece, tree.offsets, strict=True)
                    ]
                    states = self._forward_tree(attention)[self.tensor(np.concatenate(wanted) - held)]
                    yield Pass(piece, states, attention.kept, tree.offsets)

        return walk(plan_passes(paths, budget, together, self.trunks), {}, 0)

    def count_passes(self, paths: Sequence[Path], budget: int, together: int = 1) -> int:
        return len(plan_passes(paths, budget, together, trunks=False))

    def head(self, states: Tensor) -> Tensor:
        with self.autocast():
            return self.output_layer(states)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """[tokens], [tokens] -> [tokens, width]"""
        with self.autocast():
            output = self.backbone(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                coppice_attention=attention,
            )
        return output.last_hidden_state[0]

    def _forward_tree(self, attention: TreeAttention) -> Tensor:
        tree = attention.tree
        with nullcontext() if self.checkpointing else lean_activations():
            return self.forward(self.tensor(tree.tokens), attention.positions[tree.held :], attention)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _backward_through(kept: KeysValues, leaves: KeysValues) -> None:
    pairs = [pair for layer in leaves for pair in zip(kept[layer], leaves[layer], strict=True)]
    if reached := [(tensor, leaf.grad) for tensor, leaf in pairs if leaf.grad is not None]:
        tensors, gradients = zip(*reached, strict=True)
        torch.autograd.backward(tensors, gradients)
    kept.clear()
