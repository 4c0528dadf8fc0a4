"""Everything in this process. The generator and the learner share one model, so no weights are moved."""

from pathlib import Path
from typing import Any

from coppice.checkpoints.format import Checkpoint
from coppice.config import Config, GenerationConfig
from coppice.data import Chat
from coppice.generate import Generator, Stopping
from coppice.models.distribution import Distribution
from coppice.models.language_model import LanguageModel, StockModel
from coppice.models.loading import load_model, pick_device
from coppice.models.saving import probe, save_model
from coppice.objectives.policy_loss import uses_reference
from coppice.runtime.memory import plan_memory
from coppice.train.learner import Learner
from coppice.train.optimizer import Optimizer


class LocalSampler:
    """A model to sample from. `weights` is a folder to load in place of the recipe's model."""

    def __init__(
        self,
        config: Config,
        model_config: Any,
        chat: Chat,
        weights: Path | None = None,
        training: bool = False,
    ) -> None:
        device, generation = pick_device(), config.policy.generation
        policy = config.policy.model_copy(update={"model_name": str(weights or config.policy.model_name)})
        self.memory = plan_memory(config, model_config, device, training)
        self.model = load_model(policy, model_config, device)
        sampling = Distribution(generation.temperature, generation.top_k, generation.top_p)
        self.generator = Generator(
            self.model, sampling, stopping(generation, chat, self.model), self.memory.cache_bytes
        )
        self.notes = _notes(config, self.model)


class LocalRuntime(LocalSampler):
    def __init__(
        self, config: Config, model_config: Any, chat: Chat, horizon: int, resumed: Checkpoint | None = None
    ) -> None:
        """`horizon` is the number of steps that the learning-rate schedule spans."""
        super().__init__(config, model_config, chat, resumed.path if resumed else None, training=True)
        self.state_bytes = self.memory.state_bytes
        self._chat, budgets = chat, (self.memory.train_tokens, self.memory.forward_tokens)
        self.policy = Learner(self.model, self.generator.distribution, *budgets)
        parameters, ticks = (
            dict(self.model.module.named_parameters()),
            resumed.manifest.step if resumed else 0,
        )
        self.optimizer = Optimizer(parameters, config.policy, horizon, ticks)
        if resumed and resumed.optimizer_files:
            self.optimizer.load(resumed.optimizer_files)
        elif resumed:
            self.notes.append(
                "The checkpoint has no optimizer state (save_optimizer), so that starts afresh."
            )
        self.reference: Learner | None = None
        if uses_reference(config.loss_fn):
            # The KL term compares whole distributions, so the reference takes no top-k or top-p.
            starting_model = load_model(config.policy, model_config, self.model.device)
            whole = Distribution(config.policy.generation.temperature)
            self.reference = Learner(starting_model, whole, *budgets)

    def probe(self) -> list[float]:
        return probe(self.model)

    def save(self, model_folder: Path, optimizer_folder: Path | None) -> None:
        stop_ids = dict.fromkeys(
            [*reversed(self._chat.stop_token_ids), *sorted(self.generator.stopping.token_ids)]
        )
        save_model(self.model.module, self._chat.tokenizer, list(stop_ids), model_folder)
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
    if "backend" in policy.generation.model_fields_set:
        notes.append(f"Coppice's own engine samples, in place of {policy.generation.backend}.")
    if isinstance(model, StockModel):
        notes.append(
            f"This model runs on its stock forward, with the same results but slowly: {model.reason}."
        )
    return notes
