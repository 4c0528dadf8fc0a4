"""The `grpo` and `loss_fn` sections of a recipe."""

from typing import Literal

from coppice.config.loop import LoopConfig
from coppice.config.section import Section, key


class AdvantageConfig(Section):
    name: str = key("grpo", "How rewards become advantages.")
    normalize_rewards: bool = key(True, "The value in use of `grpo.normalize_rewards`.")
    use_leave_one_out_baseline: bool = key(True, "The value in use of `grpo.use_leave_one_out_baseline`.")


class RewardScalingConfig(Section):
    enabled: bool = key(False, "Clip each reward to the source range, then map that range onto the target.")
    source_min: float = key(0.0, "Low end of the source range.")
    source_max: float = key(1.0, "High end of the source range.")
    target_min: float = key(0.0, "What `source_min` becomes.")
    target_max: float = key(1.0, "What `source_max` becomes.")


class RewardShapingConfig(Section):
    enabled: bool = key(False, "Lower the reward of long replies.")
    max_response_length: int = key(512, "The reply length at which the whole penalty is due.", gt=0)
    overlong_buffer_length: int = key(128, "The penalty starts this many tokens before that length.", gt=0)
    overlong_buffer_penalty: float = key(1.0, "The whole penalty.")
    stop_properly_penalty_coef: float | None = key(
        None, "In place of the length penalty, multiply the reward of a cut-off reply by this.", ge=0, le=1
    )


class GrpoConfig(LoopConfig):
    num_prompts_per_step: int = key(32, "Prompts in a step. An epoch's last, short batch is dropped.", gt=0)
    num_generations_per_prompt: int = key(16, "Replies sampled for each prompt; at least 2.", gt=0)

    normalize_rewards: bool = key(True, "Divide advantages by the spread of the group's rewards.")
    use_leave_one_out_baseline: bool = key(True, "Leave a reply out of its own baseline and spread.")
    advantage_clip_low: float | None = key(None, "The least advantage.")
    advantage_clip_high: float | None = key(None, "The greatest advantage.")
    overlong_filtering: bool = key(False, "Leave cut-off replies out of the loss.")
    adv_estimator: AdvantageConfig = AdvantageConfig()
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    reward_shaping: RewardShapingConfig = RewardShapingConfig()

    val_start_at: int = key(-1, "No periodic validation before this step.")
    max_val_samples: int | None = key(256, "The most validation prompts to use; null for all.", ge=0)
    val_num_generations_per_prompt: int = key(1, "Replies sampled for each validation prompt.", gt=0)

    def _periodic(self, step: int) -> bool:
        return step >= self.val_start_at and super()._periodic(step)


class LossConfig(Section):
    ratio_clip_min: float = key(0.2, "The probability ratio is clipped below at 1 minus this.", ge=0)
    ratio_clip_max: float = key(0.2, "The probability ratio is clipped above at 1 plus this.", ge=0)
    ratio_clip_c: float | None = key(None, "Caps the ratio where the advantage is negative.", gt=1)
    token_level_loss: bool = key(True, "Average over tokens. False: within each reply, then over replies.")
    sequence_level_importance_ratios: bool = key(False, "GSPO: one ratio for a whole reply.")
    force_on_policy_ratio: bool = key(False, "Hold the ratio at 1. Needs one update a step.")
    disable_ppo_ratio: bool = key(False, "REINFORCE: the advantage times the logprob, with no ratio.")
    use_cispo: bool = key(False, "CISPO: the clipped ratio is a weight with no gradient.")
    positive_example_nll_weight: float = key(
        0.0, "Weight of a likelihood term on rewarded replies. Ignored: GRPO has no such term.", ge=0
    )

    reference_policy_kl_penalty: float = key(0.01, "Weight of the KL to the starting model.", ge=0)
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = key("k3", "The estimator of that KL.")
    kl_input_clamp_value: float | None = key(20.0, "Bound on the logprob gap that enters the KL.", gt=0)
    kl_output_clamp_value: float | None = key(10.0, "Bound on each token's KL.", gt=0)
    use_on_policy_kl_approximation: bool = key(False, "Weight the KL by the trainer-to-sampler ratio.")
    use_kl_in_reward: bool = key(False, "Take the KL out of the loss. Under GRPO that leaves no KL at all.")

    use_importance_sampling_correction: bool = key(False, "Weight tokens by the trainer-to-sampler ratio.")
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = key(
        None, "What happens to a weight out of bounds: it is clipped, zeroed, or its whole reply is zeroed."
    )
    truncated_importance_sampling_ratio: float | None = key(None, "Upper bound on that weight.", gt=0)
    truncated_importance_sampling_ratio_min: float | None = key(None, "Lower bound on that weight.", ge=0)
