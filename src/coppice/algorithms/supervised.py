"""The one loop of SFT, DPO and reward models."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coppice.algorithms.loop import Loop, Metrics
from coppice.algorithms.reference import ReferenceTable
from coppice.config import DpoConfig
from coppice.data import PromptStream
from coppice.models.distribution import Logprobs
from coppice.objectives.sums import LossSums, loss_metrics
from coppice.objectives.supervised import bradley_terry_loss, dpo_loss, sft_loss
from coppice.report import Stopwatch
from coppice.types import Targets, Transcript

# Reference logprobs are computed for at most this many steps at a time, and at first for fewer.
STEPS_AHEAD = 64


class Supervised(Loop):
    """SFT. The other methods change the loss and what it is a mean over."""

    validation_loss = "val_loss"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self.config.supervised
        limit = settings.val_rows if settings else None
        self.held_out = [
            rows.sample(min(len(rows), limit or len(rows)), self.config.loop.seed)
            for rows in self.setup.data.validation
        ]

    def prepare(self, rows: Sequence[Transcript], clock: Stopwatch) -> None:
        """Called before `loss` is asked about these rows."""

    def loss(self, rows: Sequence[Transcript], indices: list[int], outputs: Tensor) -> LossSums:
        """`outputs` are those of some of the rows' sequences, which `indices` name in turn."""
        return sft_loss(outputs)

    def denominator(self, rows: Sequence[Transcript]) -> int:
        return _scored_tokens(rows)

    def step(self, step: int, clock: Stopwatch) -> Metrics:
        with clock.time("data_processing"):
            rows = self.stream.take(step, {})
        self.prepare(rows, clock)
        sequences, denominator, optimizer = _sequences(rows), self.denominator(rows), self.runtime.optimizer
        sums: list[LossSums] = []

        def share(indices: list[int], outputs: Logprobs) -> Tensor:
            sums.append(self.loss(rows, indices, outputs.unfiltered))
            self.console.advance(len(indices))
            return sums[-1].loss / denominator

        self.console.phase("training", len(sequences))
        with clock.time("policy_training"), _seeded(self.config.loop.seed, step):
            metrics = {"loss": self.runtime.policy.forward_backward(sequences, share), "lr": optimizer.lr}
            self.journal.before_update()
            metrics["grad_norm"] = optimizer.step()
            optimizer.tick()
        metrics |= loss_metrics(sums) | {
            "num_valid_samples": len(rows),
            "global_valid_seqs": len(rows) * (1 + self.config.on_pairs),
            "global_valid_toks": _scored_tokens(rows),
            **({} if self.config.on_pairs else {"num_unmasked_tokens": denominator}),
        }
        return {f"train/{name}": value for name, value in metrics.items()}

    def validate(self, step: int, clock: Stopwatch) -> Metrics:
        parts: dict[str, list[tuple[LossSums, Sequence[Transcript]]]] = {"validation": []}
        for rows in self.held_out:
            self.prepare(rows, Stopwatch())
            sequences = _sequences(rows)
            self.console.phase("validation", len(sequences))
            outputs = torch.cat(self.runtime.policy.forward(sequences, self.console.advance))
            parts[f"validation-{rows[0].dataset}"] = [
                (self.loss(rows, [*range(len(sequences))], outputs), rows)
            ]
            parts["validation"] += parts[f"validation-{rows[0].dataset}"]
        if self.config.on_pairs:  # the name that NeMo RL's recipes rank checkpoints by
            parts.setdefault("validation-default", parts["validation"])
        return {
            f"{prefix}/{name}": value
            for prefix, own in parts.items()
            for name, value in self._pooled(own).items()
        }

    def _pooled(self, parts: Sequence[tuple[LossSums, Sequence[Transcript]]]) -> Metrics:
        sums, rows = [each for each, _ in parts], [row for _, own in parts for row in own]
        loss = sum(each.loss.item() for each in sums) / self.denominator(rows)
        return loss_metrics(sums) | {self.validation_loss: loss, "num_valid_samples": len(rows)}


class RewardModelling(Supervised):
    validation_loss = "loss"

    def loss(self, rows: Sequence[Transcript], indices: list[int], outputs: Tensor) -> LossSums:
        return bradley_terry_loss(outputs[np.argsort(indices)].view(-1, 2))

    def denominator(self, rows: Sequence[Transcript]) -> int:
        return len(rows)


class Dpo(RewardModelling):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings, resumed = self.config.dpo or DpoConfig(), self.journal.resumed
        self.table = ReferenceTable(self.setup.data, resumed.state_folder if resumed else None)

    def prepare(self, rows: Sequence[Transcript], clock: Stopwatch) -> None:
        with clock.time("policy_and_reference_logprobs"):
            if self.table.lacking(rows):
                with self.runtime.reference(untrained=not self.journal.step) as reference:
                    for batch in chain([rows], self._ahead() if rows[0].role == "train" else self.held_out):
                        self.table.fill(reference, batch, self.console)

    def _ahead(self) -> Iterator[Sequence[Transcript]]:
        """What else to score while the starting model is at hand. Under LoRA it always is."""
        if self.config.policy.lora:
            return
        stream, now = PromptStream(self.setup.data, self.config), self.journal.step + 1
        stream.load_state_dict(self.stream.state_dict())
        for step in range(now + 1, min(now + min(8 * now, STEPS_AHEAD), self.steps + 1)):
            if self.journal.has_time():
                yield stream.take(step, {})
        yield from self.held_out

    def loss(self, rows: Sequence[Transcript], indices: list[int], outputs: Tensor) -> LossSums:
        lengths = [len(rows[index // 2].sequences[index % 2].positions) for index in indices]
        order = np.argsort(indices)
        totals = torch.stack([each.double().sum() for each in outputs.split(lengths)])[order].view(-1, 2)
        reference = totals.new_tensor([self.table.get(rows[x // 2]) for x in sorted(indices)[::2]])
        return dpo_loss(totals, reference, totals.new_tensor(lengths)[order].view(-1, 2), self.settings)

    def save_more(self, folder: Path) -> None:
        self.table.save(folder)


def _sequences(rows: Sequence[Transcript]) -> list[Targets]:
    return [sequence for row in rows for sequence in row.sequences]


def _scored_tokens(rows: Sequence[Transcript]) -> int:
    return sum(len(sequence.positions) for sequence in _sequences(rows))


@contextmanager
def _seeded(seed: int, step: int) -> Iterator[None]:
    """For LoRA's dropout."""
    with torch.random.fork_rng():
        torch.manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
        yield
