"""A benchmark job on TRL's GRPOTrainer."""

import tempfile
import time
from dataclasses import dataclass

from benchmarks.grpo import shop
from benchmarks.grpo.workloads import KL_PENALTY, LEARNING_RATE, Job, Result, reward
from benchmarks.host import peak_gb


@dataclass(frozen=True)
class Settings:
    micro_batch: int
    checkpointing: bool = False
    continuous_batching: bool = False

    def __str__(self) -> str:
        extras = ", checkpointing" * self.checkpointing + ", continuous batching" * self.continuous_batching
        return f"micro-batch {self.micro_batch}{extras}"


def run(job: Job, settings: Settings) -> Result:
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.trl_clock import StepClock

    clock = StepClock()
    totals = {"generation_seconds": 0.0, "generated_tokens": 0, "prompt_tokens": 0, "turns": 0}

    class Timed(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            start = time.perf_counter()
            output = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            totals["generation_seconds"] += time.perf_counter() - start
            totals["prompt_tokens"] += sum(map(len, prompt_ids)) // job.samples
            totals["generated_tokens"] += sum(map(len, output[0]))
            totals["turns"] += len(prompt_ids)
            return output

    def score(completions, **_):
        return [reward(completion[-1].get("content") or "") for completion in completions]

    rows = [{"prompt": [{"role": "user", "content": text}]} for text in job.questions()]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            per_device_train_batch_size=settings.micro_batch,
            gradient_accumulation_steps=job.prompts * job.samples // settings.micro_batch,
            activation_checkpointing=settings.checkpointing,
            use_transformers_continuous_batching=settings.continuous_batching,
            optim="adamw_torch_fused",
            num_generations=job.samples,
            # With tools, TRL's limit covers a whole episode and its results.
            max_completion_length=job.new_tokens * (2 * shop.TURNS if job.tools else 1),
            max_tool_calling_iterations=shop.TURNS - 1,
            beta=KL_PENALTY,
            learning_rate=LEARNING_RATE,
            max_steps=job.steps,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Timed(
            job.model,
            job.reward_model or score,
            config,
            Dataset.from_list(rows),
            callbacks=[clock],
            tools=job.tools or None,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return Result(sum(clock.seconds), **totals, peak_gb=peak_gb())
