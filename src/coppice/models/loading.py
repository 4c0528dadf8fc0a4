"""Checks a model against its recipe, and loads it."""

import copy
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from coppice.config import PolicyConfig
from coppice.errors import InputError, Problem
from coppice.models.language_model import LanguageModel
from coppice.models.probe import wrap

# Tokenizers of one family differ in a few special tokens at most.
SAME_VOCABULARY = 0.95


def pick_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype(policy: PolicyConfig, device: torch.device) -> torch.dtype:
    return getattr(torch, policy.precision or ("float32" if device.type == "cpu" else "bfloat16"))


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def read_model_config(policy: PolicyConfig) -> Any:
    """The model's transformers config with the recipe's overrides. Loads no weights."""
    quieten()
    try:
        config = AutoConfig.from_pretrained(policy.model_name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _unloadable(policy, error) from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        message = f"{policy.model_name} is a {config.model_type} model. Name a causal language model."
        raise InputError.at("policy.model_name", message)
    if not policy.hf_config_overrides:
        return config
    if unknown := [name for name in policy.hf_config_overrides if not _has_setting(config, name)]:
        message = f"a {config.model_type} config has no {', '.join(unknown)}. Correct or remove it."
        raise InputError.at("policy.hf_config_overrides", message)
    return type(config).from_dict(_overridden(config.to_dict(), policy.hf_config_overrides))


def check_fit(policy: PolicyConfig, config: Any, tokenizer: Any) -> None:
    """Refuse a tokenizer, stop token or length that the model cannot take."""
    text, problems = config.get_text_config(), []
    if misfit := _tokenizer_misfit(policy, text.vocab_size, tokenizer):
        message = f"{policy.tokenizer.name} does not fit {policy.model_name}: {misfit}. Name the model's own."
        problems.append(Problem("policy.tokenizer.name", message))
    if outside := [token for token in policy.generation.stop_token_ids or () if token >= text.vocab_size]:
        message = f"the model has {text.vocab_size} tokens, so it cannot produce {outside}. Correct the ids."
        problems.append(Problem("policy.generation.stop_token_ids", message))
    positions = getattr(text, "max_position_embeddings", None)
    if positions and not hasattr(text, "rope_parameters") and policy.generation.max_model_len > positions:
        message = f"{policy.model_name} has {positions} positions. Set this to {positions} or less."
        problems.append(Problem("policy.max_total_sequence_length", message))
    if problems:
        raise InputError(problems)


def load_model(policy: PolicyConfig, config: Any, device: torch.device) -> LanguageModel:
    """The model with float32 weights, in evaluation mode for good: dropout would part sampler and trainer."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            policy.model_name,
            config=copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
            trust_remote_code=False,
        )
    except (OSError, SafetensorError) as error:
        raise _unloadable(policy, error) from error
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        message = (
            f"{policy.model_name} lacks {len(missing)} weights, such as {missing[0]}. Name a whole model."
        )
        raise InputError.at("policy.model_name", message)
    module.to(device).eval()
    for name, parameter in module.named_parameters():
        # Float32 weights come mapped from their file, unaligned, and the alignment changes how sums round.
        if not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()
        if policy.freeze_moe_router and name.split(".")[-2] in ("gate", "router"):
            parameter.requires_grad_(False)
    model = wrap(module, compute_dtype(policy, device), policy.generation.max_model_len)
    if policy.activation_checkpointing:
        model.checkpoint_activations()
    return model


def count_parameters(config: Any) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()


def _has_setting(config: Any, name: str) -> bool:
    return hasattr(config, name) or (name == "rope_theta" and hasattr(config, "rope_parameters"))


def _overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Nested settings merge. Rotary settings go by three names, of which transformers stores one."""
    for name, value in overrides.items():
        if name in ("rope_scaling", "rope_theta") and "rope_parameters" in settings:
            name, value = "rope_parameters", {name: value} if name == "rope_theta" else dict(value or {})
            if "type" in value:
                value["rope_type"] = value.pop("type")
        nested = isinstance(value, dict) and isinstance(settings.get(name), dict)
        settings = {**settings, name: _overridden(settings[name], value) if nested else value}
    return settings


def _tokenizer_misfit(policy: PolicyConfig, vocabulary: int, tokenizer: Any) -> str | None:
    if tokenizer.vocab_size > vocabulary:
        return f"it has {tokenizer.vocab_size} tokens and the model {vocabulary}"
    if policy.tokenizer.name == policy.model_name:
        return None
    try:
        own = AutoTokenizer.from_pretrained(policy.model_name, trust_remote_code=False).get_vocab().items()
    except (OSError, ValueError):  # a bare model has nothing to compare with
        return None
    # For a folder without tokenizer files, transformers makes one of a few special tokens.
    if len(own) > vocabulary / 2 and len(own & tokenizer.get_vocab().items()) < SAME_VOCABULARY * len(own):
        return "it numbers the tokens differently"
    return None


def _unloadable(policy: PolicyConfig, error: Exception) -> InputError:
    cause = str(error).strip().splitlines()[0]
    message = f"cannot load {policy.model_name}. Give a hub id or a folder saved by transformers. ({cause})"
    return InputError.at("policy.model_name", message)
