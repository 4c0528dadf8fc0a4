"""Samples replies to prompts, and has each one scored while the others are still being written."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Literal

from coppice.config import GenerationConfig
from coppice.data import Chat
from coppice.envs import Environments
from coppice.generate import Generator, Request
from coppice.report import Console, Stopwatch
from coppice.types import Episode, Feedback, Group, Message, Prompt, Sample

_STREAMS = {"train": 0, "validation": 1}


class Collector:
    def __init__(
        self,
        generator: Generator,
        environments: Environments,
        chat: Chat,
        generation: GenerationConfig,
        seed: int,
        console: Console,
    ) -> None:
        self.generator = generator
        self.environments = environments
        self.chat = chat
        self.generation = generation
        self.seed = seed
        self.console = console

    def collect(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        split: Literal["train", "validation"],
        first_id: int,
        clock: Stopwatch,
    ) -> list[Group]:
        """A group for each prompt. Its random numbers follow from the run's seed, the split and its id."""
        requests = [
            Request(prompt.tokens, samples, self._room(prompt), (self.seed, _STREAMS[split], number))
            for number, prompt in enumerate(prompts, first_id)
        ]
        replies: dict[tuple[int, int], tuple[Sample, list[Message], Future[Feedback]]] = {}
        self.console.phase("sampling" if split == "train" else "validating", len(prompts) * samples)
        with clock.time("generation"), closing(self.generator.generate(requests)) as finished:
            for number, index, sample in finished:
                prompt = prompts[number]
                messages = [
                    *prompt.messages,
                    {"role": "assistant", "content": self.chat.decode(sample.tokens)},
                ]
                replies[number, index] = sample, messages, self.environments.submit(prompt, messages)
                self.console.advance()
        self.console.phase("scoring", len(replies))
        episodes = {}
        with clock.time("reward_calculation"):
            for key, (sample, messages, feedback) in replies.items():
                episodes[key] = Episode(sample, messages, feedback.result())  # it has its own deadline
                self.console.advance()
        return [
            Group(first_id + number, prompt, [episodes[number, index] for index in range(samples)])
            for number, prompt in enumerate(prompts)
        ]

    def _room(self, prompt: Prompt) -> int:
        return min(self.generation.max_new_tokens, self.generation.max_model_len - len(prompt.tokens))
