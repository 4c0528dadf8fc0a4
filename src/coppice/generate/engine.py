"""The scheduler: admits prompts while there is room, samples, and retires each row as it stops."""

from collections import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from coppice.errors import RunError
from coppice.generate.decoders import Decoder, Fork, StockDecoder, TreeDecoder
from coppice.generate.past import Past
from coppice.models.distribution import Distribution
from coppice.models.language_model import LanguageModel, StockModel, TreeModel
from coppice.types import Sample, StopReason


@dataclass(frozen=True)
class Request:
    """`samples` replies to one prompt. A reply's random numbers depend on `seed` and its index alone."""

    prompt: Sequence[int]
    samples: int
    max_new_tokens: int
    seed: Sequence[int]
    first: int = 0  # the first reply's index
    stop_strings: Sequence[str] = ()  # besides the generator's own
    continues: bool = False  # whether a later request may go on from a reply
    past: Past | None = None  # from the sample that `prompt` goes on from


class Later(Protocol):
    """Requests that depend on earlier replies. They are numbered on from those before."""

    @property
    def pending(self) -> int:
        """How many may still come."""

    def take(self, wait: bool) -> Sequence[Request]:
        """Those that are ready. With `wait`, there is nothing else to do until one is."""


@dataclass(frozen=True)
class Stopping:
    """What ends a reply before its limit. The token that ends it stays in it."""

    token_ids: frozenset[int] = frozenset()
    strings: Sequence[str] = ()
    decode: Callable[[list[int]], str] = str

    def reason(self, tokens: list[int], limit: int) -> StopReason | None:
        if tokens[-1] in self.token_ids:
            return "stop_token"
        if self.strings:
            # A token is at least a byte, and one more is needed because decoding may strip a leading space.
            tail = self.decode(tokens[-max(len(string.encode()) for string in self.strings) - 1 :])
            if any(string in tail for string in self.strings):
                return "stop_string"
        return "length" if len(tokens) >= limit else None


@dataclass
class _Row:
    request: int
    index: int
    limit: int
    random: np.random.Generator
    stopping: Stopping
    continues: bool
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Generator:
    def __init__(
        self, model: LanguageModel, distribution: Distribution, stopping: Stopping, memory_bytes: int
    ) -> None:
        """`memory_bytes` bounds the keys and values, except that one row is always let in."""
        self.model = model
        self.distribution = distribution
        self.stopping = stopping
        self.memory_bytes = memory_bytes

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], later: Later | None = None
    ) -> abc.Generator[tuple[int, int, Sample], None, None]:
        """Yield (request, index within it, sample) as each reply ends."""
        decoder = self._decoder()
        (forks, waiting), numbered = self._queue(requests, 0, decoder), len(requests)
        rows: list[_Row] = []
        with decoder.running():
            while rows or forks or (later and later.pending):
                # Rows that join together share their attention calls, so let a few gather first.
                if later and 3 * later.pending >= max(len(rows), 1):
                    requests = later.take(wait=not (rows or forks))
                    forks[:0], waiting[:0] = self._queue(requests, numbered, decoder)
                    numbered += len(requests)
                if not (rows or forks):
                    continue
                logits = [decoder.step([row.tokens[-1] for row in rows])] if rows else []
                while forks and (count := decoder.admissible(forks)):
                    logits.append(decoder.admit(forks[:count]))
                    rows += [row for siblings in waiting[:count] for row in siblings]
                    del forks[:count], waiting[:count]
                self._extend(rows, torch.cat(logits) if len(logits) > 1 else logits[0])
                reasons = [row.stopping.reason(row.tokens, row.limit) for row in rows]
                for place, (row, reason) in enumerate(zip(rows, reasons, strict=True)):
                    if reason:
                        past = decoder.past(place) if row.continues else None
                        yield row.request, row.index, Sample(row.tokens, row.logprobs, reason, past)
                rows = [rows[index] for index in decoder.retire([reason is None for reason in reasons])]

    def _queue(
        self, requests: Sequence[Request], first: int, decoder: Decoder
    ) -> tuple[list[Fork], list[list[_Row]]]:
        """Forks and their rows, longest prompt first, so that prompts admitted together are alike."""
        forks, members = [], []
        ordered = sorted(enumerate(requests, first), key=lambda x: (not x[1].past, -len(x[1].prompt)))
        for (prompt, limit, past), alike in groupby(
            ordered, lambda x: (x[1].prompt, x[1].max_new_tokens, x[1].past)
        ):
            rows = [row for number, request in alike for row in self._rows(number, request)]
            most = decoder.most_rows(len(prompt), limit)
            for start in range(0, len(rows), most):
                members.append(rows[start : start + most])
                forks.append(Fork(prompt, len(members[-1]), limit, past))
        return forks, members

    def _rows(self, number: int, request: Request) -> abc.Iterator[_Row]:
        stopping = replace(self.stopping, strings=(*self.stopping.strings, *request.stop_strings))
        for index in range(request.first, request.first + request.samples):
            random = np.random.default_rng([*request.seed, index])
            yield _Row(number, index, request.max_new_tokens, random, stopping, request.continues)

    def _decoder(self) -> Decoder:
        match self.model:
            case TreeModel():
                return TreeDecoder(self.model, self.memory_bytes)
            case StockModel():
                return StockDecoder(self.model)
        raise TypeError(f"no decoder for {type(self.model).__name__}")

    def _extend(self, rows: list[_Row], logits: Tensor) -> None:
        logprobs = self.distribution.filtered(self.distribution.unfiltered(logits))
        if self.distribution.temperature == 0:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            tokens = draw(logprobs.exp(), logprobs.new_tensor([[row.random.random()] for row in rows]))
        chosen = logprobs.gather(-1, tokens)
        if chosen.isnan().any():
            raise RunError(
                "The model's logits are not finite. Lower the learning rate, or check its weights."
            )
        for row, [token], [logprob] in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse transform sampling, overwriting `probabilities`. [rows, vocabulary], [rows, 1] -> [rows, 1]"""
    running = probabilities.cumsum_(-1)
    # The first token whose running sum reaches a point in (0, total] cannot have probability 0.
    points = (1 - uniforms).clamp_(min=2**-25) * running[:, -1:]
    return torch.searchsorted(running, points).clamp_(max=running.shape[-1] - 1)
