"""Low-rank adapters. peft holds, names, saves and merges them; `products` computes them."""

import math
import os
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from coppice.config import LoraConfig, PolicyConfig
from coppice.errors import InputError, Problem
from coppice.models.products import LINEAR_LAYERS, Adapter, plain_forward

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Megatron's fused layers, as transformers' models name their parts.
_FUSED = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj", "qkv_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj", "gate_up_proj"),
    "linear_fc2": ("down_proj",),
}


def is_adapter(name: str | Path) -> bool:
    return (Path(name) / SETTINGS).is_file() and not (Path(name) / "config.json").is_file()


def choose_layers(module: Any, policy: PolicyConfig, lora: LoraConfig) -> dict[str, Any]:
    """The linear layers to adapt, by name. The model needs no weights."""
    head = module.get_output_embeddings() or getattr(module, "score", None)
    tied = head is not None and head.weight is module.get_input_embeddings().weight
    linear = {name: layer for name, layer in module.named_modules() if type(layer) in LINEAR_LAYERS}
    if tied or lora.train_embeddings or not lora.targets or policy.reward_model_cfg.enabled:
        linear = {name: layer for name, layer in linear.items() if layer is not head}
    offered = f"These can be adapted: {', '.join(dict.fromkeys(name.rpartition('.')[2] for name in linear))}."
    if idle := [pattern for pattern in lora.targets if not any(_matches(name, pattern) for name in linear)]:
        raise InputError(
            Problem(f"{policy.lora_key}.target_modules", f"{x} is no layer. {offered}") for x in idle
        )
    chosen = {
        name: layer
        for name, layer in linear.items()
        if any(_matches(name, pattern) for pattern in lora.targets or ["*"])
        and not any(_matches(name, pattern) for pattern in lora.exclude_modules)
    }
    if not chosen:
        raise InputError.at(f"{policy.lora_key}.exclude_modules", f"leaves no layer to train. {offered}")
    return chosen


def _matches(name: str, pattern: str) -> bool:
    start, dot, last = pattern.rpartition(".")
    patterns = [start + dot + part for part in (last, *_FUSED.get(last, ()))]
    return any(fnmatchcase(name, each) or fnmatchcase(name, f"*.{each}") for each in patterns)


def add_adapters(module: Any, policy: PolicyConfig, lora: LoraConfig) -> Any:
    """Change `module` in place, drawing from torch's generator. Returns peft's model around it."""
    import peft

    layers = choose_layers(module, policy, lora)
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    whole = [name for name, layer in module.named_modules() if lora.train_embeddings and layer in ends]
    tied = len(whole) == 2 and ends[0].weight is ends[1].weight
    settings = peft.LoraConfig(
        task_type="SEQ_CLS" if policy.reward_model_cfg.enabled else "CAUSAL_LM",
        r=lora.dim,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(layers),
        modules_to_save=whole[: 1 if tied else 2] or None,
        ensure_weight_tying=tied,
        fan_in_fan_out=not all(isinstance(layer, nn.Linear) for layer in layers.values()),
    )
    model = peft.get_peft_model(module, settings)
    base = policy.model_name
    settings.base_model_name_or_path = os.path.abspath(base) if os.path.isdir(base) else base
    for name, layer in layers.items():
        holder = module.get_submodule(name)
        down, up = holder.lora_A["default"].weight, holder.lora_B["default"].weight
        with torch.no_grad():
            nn.init.xavier_normal_(down) if lora.xavier else nn.init.kaiming_uniform_(down, math.sqrt(5))
        before = lora.dropout_position == "pre"
        layer.adapter = Adapter(holder, down, up, lora.alpha / lora.dim, lora.dropout, before)
        layer.forward = partial(plain_forward, layer)
        holder.forward = layer.__call__
    return model


def load_adapters(model: Any, folder: Path) -> None:
    import peft

    peft.set_peft_model_state_dict(model, load_file(folder / WEIGHTS))


def merge_adapters(module: Any, folder: str) -> Any:
    import peft

    settings = peft.PeftConfig.from_pretrained(folder)
    settings.task_type = None  # a reward model may start from a language model's adapter
    return peft.PeftModel.from_pretrained(module, folder, config=settings).merge_and_unload().requires_grad_()
