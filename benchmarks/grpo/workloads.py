"""The work that both trainers are given, and the form of their results."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from benchmarks.grpo import shop

LEARNING_RATE = 1e-6
KL_PENALTY = 0.01


@dataclass(frozen=True)
class Workload:
    new_tokens: int
    target: float  # times TRL's speed
    examples: int = 0  # worked examples before each question
    tools: bool = False
    reward_model: bool = False


WORKLOADS = {
    "gsm8k-192": Workload(192, 2.5),
    "gsm8k-448": Workload(448, 2.5),
    "six-shot-32": Workload(32, 9, examples=6),
    "reward-model": Workload(192, 2.5, reward_model=True),
    "tools": Workload(64, 4, tools=True),
}


@dataclass(frozen=True)
class Job:
    model: str
    data: str
    workload: str
    prompts: int
    samples: int
    steps: int
    reward_model: str | None = None

    @property
    def tools(self) -> list:
        return shop.TOOLS if WORKLOADS[self.workload].tools else []

    @property
    def new_tokens(self) -> int:
        return WORKLOADS[self.workload].new_tokens

    def questions(self) -> list[str]:
        """One text for each prompt of the run. No two share a worked example."""
        if self.tools:
            return [shop.question(2000 + 311 * number) for number in range(self.prompts * self.steps)]
        rows = map(json.loads, Path(self.data).read_text(encoding="utf-8").splitlines())
        texts = []
        for _ in range(self.prompts * self.steps):
            shots = [next(rows) for _ in range(WORKLOADS[self.workload].examples)]
            worked = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in shots)
            texts.append(f"{worked}Question: {next(rows)['question']}\nAnswer:")
        return texts


@dataclass(frozen=True)
class Result:
    """Totals over the run's steps."""

    seconds: float
    generation_seconds: float
    generated_tokens: int
    prompt_tokens: int  # each prompt counted once
    turns: int
    peak_gb: float

    @property
    def ms_per_token(self) -> float:
        return 1000 * self.seconds / self.generated_tokens

    @property
    def sampling_ms(self) -> float:
        return 1000 * self.generation_seconds / self.generated_tokens

    @property
    def training_ms(self) -> float:
        return self.ms_per_token - self.sampling_ms


def reward(response: str) -> float:
    """A hash of the reply: free to compute, and every group has signal, so no work can be skipped."""
    return zlib.crc32(response.encode()) / 2**32


def needed_operations(model: str, result: Result) -> int:
    """Five passes' products: sample, reference, forward and two for backward, with each prompt once."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    body, head = module.base_model.num_parameters(exclude_embeddings=True), module.get_output_embeddings()
    replies = result.generated_tokens
    return 5 * 2 * (body * (result.prompt_tokens + replies) + head.weight.numel() * replies)
