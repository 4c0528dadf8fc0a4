"""Settings that are each valid but cannot go together, or that would train nothing."""

from collections.abc import Iterator

from coppice.config.grpo import GrpoConfig, LossConfig
from coppice.config.metrics import logged_name, unknown_metric
from coppice.config.policy import PolicyConfig
from coppice.config.schema import Config
from coppice.config.tree import Tree, get, path_of
from coppice.errors import Problem

# Keys outside the schema that only `_restatements` reads: they can repeat another key, and no more.
RESTATED = {
    "grpo": "skip_reference_policy_logprobs_calculation",
    "policy.generation": "val_temperature val_top_k val_top_p",
}


def conflicts(config: Config, tree: Tree, training: bool) -> Iterator[Problem]:
    """Each problem names in full every key that it depends on."""
    yield from _metrics(config)
    yield from _bounds(config)
    yield from _loaders(config)
    yield from _backends(config.policy)
    yield from _schedule(config.policy)
    yield from _objective(config)
    if not config.supervised:
        yield from _reinforcement(config, tree, training)


def _objective(config: Config) -> Iterator[Problem]:
    if config.policy.reward_model_cfg.enabled != bool(config.rm):
        message = f"should be {'true under rm' if config.rm else 'false: only rm trains a reward model'}."
        yield Problem("policy.reward_model_cfg.enabled", message)
    if config.dpo and not (config.dpo.preference_loss_weight or config.dpo.sft_loss_weight):
        message = "is 0, as is dpo.sft_loss_weight, so nothing would be trained. Raise either."
        yield Problem("dpo.preference_loss_weight", message)


def _reinforcement(config: Config, tree: Tree, training: bool) -> Iterator[Problem]:
    if config.eval or not training:
        yield from _evaluation(config, training)
    if config.policy.lora and config.policy.lora.dropout:
        message = "would train another policy than the one that sampled. Set it to 0."
        yield Problem(f"{config.policy.lora_key}.dropout", message)
    if config.grpo.num_generations_per_prompt == 1:
        message = "is 1, but GRPO learns by comparing replies to the same prompt. Give 2 or more."
        yield Problem("grpo.num_generations_per_prompt", message)
    if training and config.policy.generation.temperature == 0:
        message = "is 0, so all replies to a prompt would be the same. Give more; 1 is usual."
        yield Problem("policy.generation.temperature", message)
    yield from _rewards(config.grpo)
    yield from _updates(config)
    yield from _ratio(config.loss_fn)
    yield from _truncation(config.loss_fn)
    yield from _restatements(config, tree)


def _evaluation(config: Config, training: bool) -> Iterator[Problem]:
    (settings, samples, _), generation = config.evaluation, config.policy.generation
    if settings.k_value > samples:
        yield Problem("eval.k_value", f"exceeds eval.num_tests_per_prompt, which is {samples}. Raise that.")
    if samples > 1 and (generation.temperature == 0 or generation.top_k == 1):
        remedy = "Give policy.generation.temperature above 0 and policy.generation.top_k other than 1."
        yield Problem(
            "eval.num_tests_per_prompt", f"is {samples}, but greedy replies are all alike. {remedy}"
        )
    if training and not config.checkpointing.enabled:
        yield Problem("eval", "scores the last checkpoint, so it needs checkpointing.enabled=true")


def _metrics(config: Config) -> Iterator[Problem]:
    if config.checkpointing.enabled and config.checkpointing.metric_name:
        ranking = logged_name(config.checkpointing.metric_name)
        yield from unknown_metric("checkpointing.metric_name", ranking, config.algorithm)
    for index, check in enumerate(config.checks):
        yield from unknown_metric(f"checks[{index}].metric", check.metric, config.algorithm)
        if check.min is None and check.max is None:
            yield Problem(f"checks[{index}]", "cannot fail. Give it a min or a max.")


def _bounds(config: Config) -> Iterator[Problem]:
    for name in ("max_num_epochs", "max_num_steps"):
        key, bound = f"{config.algorithm}.{name}", getattr(config.loop, name)
        if bound <= 0 and (key, bound) != ("rm.max_num_steps", -1):
            message = (
                f"is {bound}, so nothing would be trained. Give 1 or more; for no limit, a large number."
            )
            yield Problem(key, message)
    if config.data.use_multiple_dataloader and config.rm and config.rm.max_num_steps == -1:
        yield Problem("rm.max_num_steps", "is -1, but data.use_multiple_dataloader never ends. Give a bound.")


def _rewards(grpo: GrpoConfig) -> Iterator[Problem]:
    low, high = grpo.advantage_clip_low, grpo.advantage_clip_high
    if low is not None and high is not None and low >= high:
        yield Problem(
            "grpo.advantage_clip_low", f"should be below grpo.advantage_clip_high, which is {high}."
        )
    scaling = grpo.reward_scaling
    if scaling.enabled and scaling.source_min >= scaling.source_max:
        message = f"should be below grpo.reward_scaling.source_max, which is {scaling.source_max}."
        yield Problem("grpo.reward_scaling.source_min", message)
    if scaling.enabled and scaling.target_min == scaling.target_max:
        message = "equals grpo.reward_scaling.target_max, so all rewards would be equal. Change one of them."
        yield Problem("grpo.reward_scaling.target_min", message)


def _updates(config: Config) -> Iterator[Problem]:
    replies = config.grpo.num_prompts_per_step * config.grpo.num_generations_per_prompt
    batch = config.policy.train_global_batch_size
    step = f"a step's {replies} replies (grpo.num_prompts_per_step x grpo.num_generations_per_prompt)"
    remedy = f"For one update a step, set policy.train_global_batch_size={replies}"
    if replies % batch:
        yield Problem("policy.train_global_batch_size", f"is {batch}, which does not divide {step}. {remedy}")
    elif config.loss_fn.force_on_policy_ratio and batch != replies:
        yield Problem("loss_fn.force_on_policy_ratio", f"needs a single update to take {step}. {remedy}")


def _loaders(config: Config) -> Iterator[Problem]:
    batch, (step, key) = config.data.num_prompts_per_dataloader, config.step_rows
    if config.data.use_multiple_dataloader and batch and step % batch:
        message = f"{batch} does not divide {key}, {step}. Change either."
        yield Problem("data.num_prompts_per_dataloader", message)


def _ratio(loss: LossConfig) -> Iterator[Problem]:
    if loss.sequence_level_importance_ratios and loss.token_level_loss:
        message = "averages over replies, not tokens. Also set loss_fn.token_level_loss=false"
        yield Problem("loss_fn.sequence_level_importance_ratios", message)
    if not loss.use_cispo:
        return
    if not loss.token_level_loss:
        yield Problem("loss_fn.use_cispo", "averages over tokens. Also set loss_fn.token_level_loss=true")
    for name in (
        "ratio_clip_c",
        "sequence_level_importance_ratios",
        "force_on_policy_ratio",
        "disable_ppo_ratio",
    ):
        if getattr(loss, name):
            yield Problem("loss_fn.use_cispo", f"cannot go with loss_fn.{name}. Turn one of them off.")


def _truncation(loss: LossConfig) -> Iterator[Problem]:
    stem = "loss_fn.truncated_importance_sampling"
    kind = loss.truncated_importance_sampling_type
    low, high = loss.truncated_importance_sampling_ratio_min, loss.truncated_importance_sampling_ratio
    if kind is None:
        if high is not None:
            yield Problem(f"{stem}_ratio", f"needs {stem}_type: tis, icepop or seq-mask-tis.")
        return
    if not loss.use_importance_sampling_correction:
        yield Problem(f"{stem}_type", "needs loss_fn.use_importance_sampling_correction=true")
    if high is None:
        yield Problem(f"{stem}_type", f"needs an upper bound. Set {stem}_ratio.")
    if low is None and kind != "tis":
        yield Problem(f"{stem}_type", f"{kind} needs a lower bound. Set {stem}_ratio_min.")
    if low is not None and high is not None and low > high:
        yield Problem(f"{stem}_ratio_min", f"should not exceed {stem}_ratio, which is {high}.")
    if kind == "seq-mask-tis" and loss.sequence_level_importance_ratios:
        message = f"{kind} cannot go with loss_fn.sequence_level_importance_ratios. Use tis or icepop."
        yield Problem(f"{stem}_type", message)


def _backends(policy: PolicyConfig) -> Iterator[Problem]:
    if policy.dtensor_cfg.enabled == policy.megatron_cfg.enabled:
        message = "equals policy.megatron_cfg.enabled. Make just one true: it says whose optimizer counts."
        yield Problem("policy.dtensor_cfg.enabled", message)
    if policy.dynamic_batching.enabled and policy.sequence_packing.enabled:
        message = "cannot go with sequence packing. Set policy.sequence_packing.enabled=false"
        yield Problem("policy.dynamic_batching.enabled", message)


def _schedule(policy: PolicyConfig) -> Iterator[Problem]:
    if policy.megatron_cfg.enabled:
        stem, schedule = "policy.megatron_cfg.scheduler", policy.megatron_cfg.scheduler
        if schedule.start_weight_decay != schedule.end_weight_decay:
            yield Problem(f"{stem}.start_weight_decay", f"should equal {stem}.end_weight_decay.")
        end = schedule.lr_decay_iters
        if schedule.lr_decay_style == "cosine" and end is not None and end <= schedule.lr_warmup_iters:
            yield Problem(f"{stem}.lr_decay_iters", f"should be above {stem}.lr_warmup_iters.")
    elif policy.scheduler:
        stages = sum(item.name is not None for item in policy.scheduler)
        milestones = [step for item in policy.scheduler for step in item.milestones or ()]
        if len(milestones) != stages - 1 or milestones != sorted(milestones):
            message = f"has {stages} stages and milestones {milestones}. Give one between each two, in order."
            yield Problem("policy.scheduler", message)


def _restatements(config: Config, tree: Tree) -> Iterator[Problem]:
    skip = "grpo.skip_reference_policy_logprobs_calculation"
    if get(tree, path_of(skip)) and config.loss_fn.reference_policy_kl_penalty:
        yield Problem(skip, f"loss_fn.reference_policy_kl_penalty needs those logprobs. Set {skip}=false")
    for name in ("temperature", "top_k", "top_p"):
        key = f"policy.generation.val_{name}"
        given, used = get(tree, path_of(key)), getattr(config.policy.generation, name)
        if given not in (None, -1 if used is None else used):
            message = f"differs from policy.generation.{name}, which validation also uses. Set {key}=null"
            yield Problem(key, message)
