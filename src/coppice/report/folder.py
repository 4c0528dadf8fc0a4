"""The folder that holds one run's recipe, metrics and rollouts."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from coppice.errors import InputError, RunError
from coppice.types import Group

Split = Literal["train", "validation"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, log_dir: str | Path, resolved_config: Mapping[str, Any]) -> Self:
        """Claim the next `exp_NNN` under `log_dir` and save the recipe in it."""
        recipe = yaml.safe_dump(dict(resolved_config), sort_keys=False, allow_unicode=True)
        try:
            path = _claim(Path(log_dir).expanduser())
            (path / "config.yaml").write_text(recipe, encoding="utf-8")
        except OSError as error:
            message = f"cannot write to {log_dir}: {error.strerror}. Choose another folder."
            raise InputError.at("logger.log_dir", message) from error
        return cls(path)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append the step's one object, with its training and validation metrics together."""
        self._append("metrics.jsonl", [{"step": step, **metrics}])

    def log_rollouts(
        self,
        step: int,
        split: Split,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[float | None]] | None = None,
    ) -> None:
        """Append one object per episode. `advantages` is [groups][episodes]."""
        if advantages is None:
            advantages = [[None] * len(group.episodes) for group in groups]
        records = (
            {"step": step, "split": split, **record}
            for group, values in zip(groups, advantages, strict=True)
            for record in _episode_records(group, values)
        )
        self._append("rollouts.jsonl", records)

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        try:
            with (self.path / name).open("a", encoding="utf-8") as file:
                # A user's messages can carry columns that JSON has no type for, such as dates.
                file.writelines(json.dumps(_finite(record), default=str) + "\n" for record in records)
        except OSError as error:
            raise RunError(f"cannot write to {self.path / name}: {error.strerror}") from error


def _claim(log_dir: Path) -> Path:
    log_dir.mkdir(parents=True, exist_ok=True)
    matches = (re.fullmatch(r"exp_([0-9]+)", entry.name) for entry in log_dir.iterdir())
    numbers = count(max((int(match[1]) for match in matches if match), default=0) + 1)
    while True:
        path = log_dir / f"exp_{next(numbers):03d}"
        try:
            path.mkdir()
        except FileExistsError:  # another run took this number after the listing
            continue
        return path


def _episode_records(group: Group, advantages: Sequence[float | None]) -> Iterator[dict[str, Any]]:
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        yield {
            "dataset": group.prompt.dataset,
            "row": group.prompt.row,
            "group": group.id,
            "messages": episode.messages,
            "reward": episode.feedback.reward,
            "rewards": episode.feedback.parts,
            "advantage": advantage,
            "stop_reason": episode.sample.stop_reason,
            "num_tokens": len(episode.sample.tokens),
            "extracted": episode.feedback.extracted,
            "failure": episode.feedback.failure,
        }


def _finite(value: Any) -> Any:
    """`value` with None for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
