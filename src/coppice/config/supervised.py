"""The `sft`, `dpo` and `rm` sections of a recipe, and the defaults that they give to other sections."""

from typing import Any

from coppice.config.loop import LoopConfig
from coppice.config.section import key
from coppice.config.tree import Tree, get, path_of

_STEPS = "Stop after this many steps, if that comes first."
_PERIOD = "Validate every so many steps, if there is a validation set; 0 for never."
_BATCHES = "Batches to take from each validation set; 0 or less for all."
_BATCH = "Rows in such a batch."


class SupervisedConfig(LoopConfig):
    val_batches: int = key(8, _BATCHES)
    val_global_batch_size: int = key(32, _BATCH, gt=0)

    @property
    def val_rows(self) -> int | None:
        """The most rows to take from each validation set."""
        return self.val_batches * self.val_global_batch_size if self.val_batches > 0 else None


class SftConfig(SupervisedConfig):
    max_num_steps: int = key(60, _STEPS)
    only_unmask_final: bool = key(False, "Train on the last assistant turn alone.")


class DpoConfig(SupervisedConfig):
    max_num_steps: int = key(150, _STEPS)
    val_period: int = key(25, _PERIOD)
    val_global_batch_size: int = key(8, _BATCH, gt=0)
    reference_policy_kl_penalty: float = key(0.05, "Beta: scales the gap between the two rewards.", gt=0)
    preference_loss_weight: float = key(1.0, "Weight of the preference term.", ge=0)
    sft_loss_weight: float = key(0.0, "Weight of the chosen reply's negative logprob.", ge=0)
    preference_average_log_probs: bool = key(False, "Divide each reward by its reply's length.")
    sft_average_log_probs: bool = key(False, "Divide the chosen reply's logprob by its length.")


class RmConfig(SupervisedConfig):
    max_num_steps: int = key(-1, "Stop after this many steps, if that comes first; -1 for no limit.")
    val_period: int = key(16, _PERIOD)
    val_batches: int = key(-1, _BATCHES)


SECTIONS: dict[str, type[SupervisedConfig]] = {"sft": SftConfig, "dpo": DpoConfig, "rm": RmConfig}

# Key -> its default under sft, dpo and rm.
DEFAULTS: dict[str, tuple[Any, Any, Any]] = {
    "policy.model_name": ("meta-llama/Llama-3.2-1B", *["meta-llama/Llama-3.2-1B-Instruct"] * 2),
    "policy.train_global_batch_size": (32, 128, 128),
    "policy.max_total_sequence_length": (1024, 1024, 8192),
    "policy.optimizer.kwargs.lr": (5e-6, 5e-6, 2e-6),
    "policy.optimizer.kwargs.weight_decay": (0.1, 0.1, 0.1),
    "policy.optimizer.kwargs.betas": ([0.9, 0.98], [0.9, 0.98], [0.9, 0.98]),
    "policy.optimizer.kwargs.eps": (1e-5, 1e-5, 1e-5),
    "policy.megatron_cfg.optimizer.lr": (5e-6, 5e-6, 2e-6),
    "policy.megatron_cfg.optimizer.weight_decay": (0.1, 0.1, 0.1),
    "policy.megatron_cfg.scheduler.lr_warmup_iters": (50, 1, 50),
    "policy.megatron_cfg.scheduler.lr_warmup_init": (4.9999e-6, 1e-8, 1.9999e-6),
    "policy.reward_model_cfg.enabled": (False, False, True),
    "checkpointing.checkpoint_dir": ("results/sft", "results/dpo", "results/rm"),
    "checkpointing.metric_name": ("val:val_loss", "val:loss", "val:loss"),
    "checkpointing.save_period": (10, 50, 16),
}


def defaults_for(algorithm: str, written: Tree) -> dict[str, Any]:
    """The keys whose default is not the schema's, which is GRPO's."""
    if algorithm not in SECTIONS:
        return {}
    defaults = {name: values[list(SECTIONS).index(algorithm)] for name, values in DEFAULTS.items()}
    if get(written, path_of("policy.optimizer.name")) not in (None, "torch.optim.AdamW"):
        defaults = {name: value for name, value in defaults.items() if ".kwargs." not in name}
    metric = get(written, path_of("checkpointing.metric_name")) or "loss"
    return defaults | {"checkpointing.higher_is_better": not str(metric).endswith("loss")}
