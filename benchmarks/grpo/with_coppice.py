"""A benchmark job through `coppice.run`."""

import tempfile

from benchmarks.grpo import shop
from benchmarks.grpo.workloads import KL_PENALTY, LEARNING_RATE, Job, Result, reward
from benchmarks.host import peak_gb


def run(job: Job) -> Result:
    import coppice

    env = [f"env.python.tools=[{','.join(f'{shop.__name__}:{x.__name__}' for x in job.tools)}]"] * bool(
        job.tools
    )
    if job.reward_model:
        env = [f"env.reward_model.model_name='{job.reward_model}'", "data.default.env_name=reward_model"]
    with tempfile.TemporaryDirectory() as folder:
        steps = coppice.run(
            "grpo",
            model=job.model,
            train=[{"input": text} for text in job.questions()],
            reward=None if job.reward_model else reward,
            overrides=[
                f"grpo.num_prompts_per_step={job.prompts}",
                f"grpo.num_generations_per_prompt={job.samples}",
                f"grpo.max_num_steps={job.steps}",
                f"loss_fn.reference_policy_kl_penalty={KL_PENALTY}",
                f"policy.optimizer.kwargs.lr={LEARNING_RATE}",
                f"policy.generation.max_new_tokens={job.new_tokens}",
                "policy.max_total_sequence_length=4096",
                "policy.precision=float32",
                "data.shuffle=false",
                "checkpointing.enabled=false",
                f"logger.log_dir='{folder}'",
                f"grpo.max_rollout_turns={shop.TURNS}",
                *env,
            ],
        ).metrics

    def total(name: str) -> float:
        return sum(step[name] for step in steps)

    return Result(
        seconds=total("timing/train/total_step_time"),
        generation_seconds=total("timing/train/generation"),
        generated_tokens=round(total("train/mean_gen_tokens_per_sample") * job.prompts * job.samples),
        prompt_tokens=round(total("train/mean_prompt_length") * job.prompts),
        turns=round(total("train/total_turns")),
        peak_gb=peak_gb(),
    )
