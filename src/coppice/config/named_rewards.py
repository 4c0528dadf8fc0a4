"""The entries of `env.<name>.reward_functions`: NeMo RL's rewards for vision-language models."""

import math
from typing import Any, Literal, Self

from pydantic import model_validator

from coppice.config.section import Section

_ANSWER = {"answer_tag": "answer"}
_SETTINGS: dict[str, dict[str, Any]] = {
    "format": {"think_tag": "think", **_ANSWER},
    "exact_alnum": _ANSWER,
    "math_expr": {"tag": "answer"},
    "bbox_giou": {"giou_penalty_thres": 10.0, **_ANSWER},
    "geo3k": {"format_score": 0.1},
}


class NamedReward(Section):
    name: Literal["format", "exact_alnum", "math_expr", "bbox_giou", "geo3k"]
    weight: float = 1.0
    kwargs: dict[str, Any] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return _SETTINGS[self.name] | (self.kwargs or {})

    @model_validator(mode="after")
    def _known_settings(self) -> Self:
        known = _SETTINGS[self.name]
        for name, value in self.settings.items():
            if name not in known:
                raise ValueError(f"{self.name} takes no {name}. Its kwargs are {', '.join(known)}")
            if isinstance(known[name], str):
                if not (isinstance(value, str) and value) or "<" in value:
                    raise ValueError(f"{name} should be a tag's name alone, such as {known[name]}")
            elif type(value) not in (int, float) or not math.isfinite(value):
                raise ValueError(f"{name} should be a number")
        if not 0 <= self.settings.get("format_score", 0) <= 1:
            raise ValueError("format_score should be from 0 to 1")
        return self
