"""The keys and values of an episode between its turns."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(eq=False)
class Held:
    """For each layer, two of [key heads, tokens, dim]."""

    layers: dict[nn.Module, list[Tensor]]
    tokens: int


@dataclass(frozen=True)
class Past:
    prompt: Held  # the episodes of a group share this one
    own: Held

    @property
    def tokens(self) -> int:
        return self.prompt.tokens + self.own.tokens
