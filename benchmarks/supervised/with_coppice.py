"""A supervised job through `coppice.run`."""

import tempfile

from benchmarks.host import peak_gb
from benchmarks.supervised.workloads import ALPHA, BETA, LEARNING_RATE, RANK, Job, Result


def run(job: Job, *overrides: str) -> Result:
    import coppice

    own = {
        "lora": [f"policy.dtensor_cfg.lora_cfg={{enabled: true, dim: {RANK}, alpha: {ALPHA}}}"],
        "dpo": [f"dpo.reference_policy_kl_penalty={BETA}"],
    }
    with tempfile.TemporaryDirectory() as folder:
        steps = coppice.run(
            "sft" if job.method == "lora" else job.method,
            model=job.model,
            train=job.rows,
            overrides=[
                f"policy.train_global_batch_size={job.batch}",
                f"policy.optimizer.kwargs.lr={LEARNING_RATE}",
                "policy.optimizer.kwargs={weight_decay: 0, betas: [0.9, 0.999], eps: 1e-8}",
                "policy.max_total_sequence_length=4096",
                "policy.precision=float32",
                "data.shuffle=false",
                "checkpointing.enabled=false",
                f"logger.log_dir='{folder}'",
                *own.get(job.method, ()),
                *overrides,
            ],
        ).metrics
    reference = [step.get("timing/train/policy_and_reference_logprobs", 0) for step in steps]
    seconds = [step["timing/train/total_step_time"] - own for step, own in zip(steps, reference, strict=True)]
    return Result(seconds, sum(reference), peak_gb(), [step["train/loss"] for step in steps])
