"""Everything in this process. The generator and the learner share one model, so no weights are moved."""

from typing import Any

from coppice.config import Config, GenerationConfig
from coppice.data import Chat
from coppice.generate import Generator, Stopping
from coppice.models.distribution import Distribution
from coppice.models.language_model import LanguageModel, StockModel
from coppice.models.loading import load_model, pick_device
from coppice.objectives.policy_loss import uses_reference
from coppice.runtime.memory import plan_memory
from coppice.train.learner import Learner
from coppice.train.optimizer import Optimizer


class LocalRuntime:
    def __init__(self, config: Config, model_config: Any, chat: Chat, horizon: int) -> None:
        """`horizon` is the number of steps that the learning-rate schedule spans."""
        device, generation = pick_device(), config.policy.generation
        memory = plan_memory(config, model_config, device)
        budgets = memory.train_tokens, memory.forward_tokens
        sampling = Distribution(generation.temperature, generation.top_k, generation.top_p)

        model = load_model(config.policy, model_config, device)
        self.generator = Generator(model, sampling, stopping(generation, chat), memory.cache_bytes)
        self.policy = Learner(model, sampling, *budgets)
        self.optimizer = Optimizer(model.module.parameters(), config.policy, horizon)
        self.reference: Learner | None = None
        if uses_reference(config.loss_fn):
            # The KL term compares whole distributions, so the reference takes no top-k or top-p.
            starting_model = load_model(config.policy, model_config, device)
            self.reference = Learner(starting_model, Distribution(generation.temperature), *budgets)
        self.notes = _notes(config, model)


def stopping(generation: GenerationConfig, chat: Chat) -> Stopping:
    own = [] if generation.ignore_eos else chat.stop_token_ids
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
