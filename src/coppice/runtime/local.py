"""Everything in this process. The generator and the learner share one model, so no weights are moved."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from coppice.checkpoints.format import Checkpoint
from coppice.config import Config, GenerationConfig
from coppice.data import Chat
from coppice.generate import Generator, Stopping
from coppice.models.distribution import Distribution
from coppice.models.language_model import LanguageModel, StockModel
from coppice.models.loading import load_model, pick_device
from coppice.models.lora import load_adapters
from coppice.models.saving import probe, save_model
from coppice.objectives.policy_loss import uses_reference
from coppice.runtime.memory import plan_memory
from coppice.train.learner import Learner
from coppice.train.optimizer import Optimizer


class LocalModel:
    """The recipe's model, as it is or, for training, as it was at the step that is `resumed`."""

    def __init__(
        self, config: Config, model_config: Any, chat: Chat, training: bool, resumed: Checkpoint | None = None
    ) -> None:
        device, policy = pick_device(), config.policy
        if resumed and not policy.lora:
            policy = policy.model_copy(update={"model_name": str(resumed.path)})
        self.config, self._model_config, self._chat = config, model_config, chat
        self.memory = plan_memory(config, model_config, device, training)
        self.model = load_model(policy, model_config, device, config.loop.seed, training)
        if resumed and policy.lora:
            load_adapters(self.model.adapters, resumed.path)
        self.notes = _notes(config, self.model)

    @property
    def distribution(self) -> Distribution:
        generation = self.config.policy.generation
        return Distribution(generation.temperature, generation.top_k, generation.top_p)

    @cached_property
    def generator(self) -> Generator:
        ends = stopping(self.config.policy.generation, self._chat, self.model)
        return Generator(self.model, self.distribution, ends, self.memory.cache_bytes)


class LocalRuntime(LocalModel):
    def __init__(
        self, config: Config, model_config: Any, chat: Chat, horizon: int, resumed: Checkpoint | None = None
    ) -> None:
        """`horizon` is the number of steps that the learning-rate schedule spans."""
        super().__init__(config, model_config, chat, True, resumed)
        self.state_bytes = self.memory.state_bytes
        self.policy = self._learner(self.model, self.distribution)
        parameters = dict(self.model.module.named_parameters())
        stride = 2 if config.on_pairs and config.policy.megatron_cfg.enabled else 1  # it counts both sides
        ticks = resumed.manifest.step if resumed else 0
        self.optimizer = Optimizer(parameters, config.policy, horizon, ticks, stride)
        if resumed and resumed.optimizer_files:
            self.optimizer.load(resumed.optimizer_files)
        elif resumed:
            self.notes.append(
                "The checkpoint has no optimizer state (save_optimizer), so that starts afresh."
            )
        self._reference = self._load_start() if self.uses_reference and not self.model.adapters else None

    @property
    def uses_reference(self) -> bool:
        """Whether every step needs the starting policy."""
        return not self.config.supervised and uses_reference(self.config.loss_fn)

    @contextmanager
    def reference(self, untrained: bool = False) -> Iterator[Learner]:
        """The starting policy. Unless every step needs it, no second model outlives the block."""
        # The KL term compares whole distributions, so the reference takes no top-k or top-p.
        whole = Distribution(self.distribution.temperature)
        if self.model.adapters:
            with self.model.adapters.disable_adapter():
                yield self._learner(self.model, whole)
        elif self._reference or untrained:
            yield self._learner(self._reference or self.model, whole)
        else:
            learner = self._learner(self._load_start(), whole)
            yield learner
            del learner.model
            gc.collect()  # its layers refer to themselves

    def _load_start(self) -> LanguageModel:
        return load_model(self.config.policy, self._model_config, self.model.device)

    def _learner(self, model: LanguageModel, distribution: Distribution) -> Learner:
        train, forward = self.memory.train_tokens, self.memory.forward_tokens
        if self.config.dpo:  # the same passes round alike, so an untrained policy's rewards are exactly 0
            forward = train
        return Learner(model, distribution, train, forward, together=1 + self.config.on_pairs)

    def probe(self) -> list[float]:
        return probe(self.model)

    def save(self, model_folder: Path, optimizer_folder: Path | None) -> None:
        others = () if self.model.scores else sorted(self.generator.stopping.token_ids)
        stop_ids = dict.fromkeys([*reversed(self._chat.stop_token_ids), *others])
        save_model(self.model, self._chat.tokenizer, list(stop_ids), model_folder)
        if optimizer_folder:
            optimizer_folder.mkdir()
            self.optimizer.save(optimizer_folder / "part-0.safetensors")


def stopping(generation: GenerationConfig, chat: Chat, model: LanguageModel) -> Stopping:
    listed = model.module.generation_config.eos_token_id
    ends = listed if isinstance(listed, list) else [listed] * (listed is not None)
    own = [] if generation.ignore_eos else chat.stop_token_ids + ends
    ids = own if generation.stop_token_ids is None else generation.stop_token_ids
    return Stopping(frozenset(ids), generation.stop_strings or (), chat.tokenizer.decode)


def _notes(config: Config, model: LanguageModel) -> list[str]:
    policy, precision = config.policy, str(model.dtype).removeprefix("torch.")
    notes = [f"{policy.model_name} on the {model.device.type.upper()}, in {precision}."]
    if model.adapters:
        trained, total = model.adapters.get_nb_trainable_parameters()
        notes.append(f"LoRA trains {trained:,} of its {total:,} parameters.")
    if "backend" in policy.generation.model_fields_set:
        notes.append(f"Coppice's own engine samples, in place of {policy.generation.backend}.")
    if isinstance(model, StockModel):
        notes.append(
            f"This model runs on its stock forward, with the same results but slowly: {model.reason}."
        )
    return notes
