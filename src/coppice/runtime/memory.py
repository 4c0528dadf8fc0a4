"""How much of the device's memory each part of a step may use.

The plan reads the device's size, not what is free at the moment, so a run cuts its batches alike every time.
"""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from coppice.config import Config
from coppice.config.placement import GENERATION, TRAIN, Placement
from coppice.models.loading import compute_dtype, count_parameters
from coppice.runtime.specs import Models

# A CPU's products are at full speed well below this, and larger passes only leave its caches.
CPU_ACTIVATION_BYTES = 0.36e9
CPU_FORWARD_TOKENS = 1536
SHARDED_CPU_BYTES = 2e9  # there each pass also pays for gathering the weights
ONE_DEVICE = Placement([[TRAIN]])
PASS_TOKENS = range(256, 32768)


@dataclass(frozen=True)
class MemoryPlan:
    parameters: int
    state_bytes: int  # weights, gradients, optimizer state and the other models
    activation_bytes: int
    cache_bytes: int  # the most that the sampler's keys and values may take
    device_bytes: int
    train_tokens: int
    forward_tokens: int


def plan_memory(
    config: Config,
    models: Models,
    device: torch.device,
    training: bool,
    placement: Placement = ONE_DEVICE,
    sharers: int = 1,
) -> MemoryPlan:
    """For a device that trains, or else one that samples. On a CPU, `sharers` workers divide the memory."""
    policy, model_config, state = config.policy, models["policy"].config, 0
    role = TRAIN if training else placement.host_of(GENERATION)
    ranks, itemsize = placement.count(TRAIN) if training else 1, compute_dtype(policy, device).itemsize
    counts = {name: count_parameters(spec.settings, spec.config) for name, spec in models.items()}
    for name, (weights, adapters) in counts.items():
        if name.startswith("env."):
            state += 4 * weights * (placement.host_of(name) == role)
        elif not training:
            state += 4 * weights * (name == "policy")
        elif device.type == "cpu" or not models[name].settings.cpu_offload:
            copies = 1 if name == "teacher" else 4 + (name == "policy" and config.uses_reference)
            state += 4 * (weights + 4 * adapters if adapters else weights * copies) // ranks
    if ranks > 1 and not config.supervised and placement.host_of(GENERATION) == TRAIN:
        state += 4 * counts["policy"][0]  # in bfloat16 too, as sampling packs a second copy
    per_token = itemsize * _activations_per_token(
        model_config.get_text_config(), policy.activation_checkpointing
    )
    per_token //= min(x.parallel_sizes[1] for x in config.trained_models.values()) if training else 1
    if device.type == "cpu":
        total = psutil.virtual_memory().total // sharers
        cache, activations = (
            total / 8,
            min(SHARDED_CPU_BYTES, total / 4) if ranks > 1 else CPU_ACTIVATION_BYTES,
        )
    else:
        total = torch.cuda.get_device_properties(device).total_memory
        cache = activations = max(total - state, 0) / 2
    tokens = min(max(int(activations / per_token), PASS_TOKENS.start), PASS_TOKENS.stop)
    forward_tokens = CPU_FORWARD_TOKENS if device.type == "cpu" and ranks == 1 else tokens
    train_tokens = min(tokens, policy.train_token_budget or tokens)
    asked = policy.generation.kv_cache_gb
    longest = policy.generation.max_model_len * (1 + config.on_pairs)
    return MemoryPlan(
        parameters=counts["policy"][0],
        state_bytes=state,
        activation_bytes=per_token * max(train_tokens, longest) if training else 0,
        cache_bytes=0 if config.supervised else int(cache if asked is None else asked * 1e9),
        device_bytes=total,
        train_tokens=train_tokens,
        forward_tokens=min(forward_tokens, policy.logprob_token_budget or forward_tokens),
    )


def _activations_per_token(text: Any, checkpointing: bool) -> int:
    """Roughly how many numbers a training pass keeps for each token."""
    width, layers = text.hidden_size, text.num_hidden_layers
    inner = getattr(text, "intermediate_size", None)
    layer = 5 * width + 2 * (inner if isinstance(inner, int) else 4 * width)
    return layers * width + 2 * layer if checkpointing else layers * layer
