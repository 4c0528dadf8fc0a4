"""A supervised job on TRL's trainers, which get each step's rows tokenised and sorted by length."""

import tempfile
import time
from dataclasses import dataclass

from benchmarks.host import peak_gb
from benchmarks.supervised.workloads import ALPHA, BETA, LEARNING_RATE, RANK, Job, Result, sequences


@dataclass(frozen=True)
class Settings:
    micro_batch: int
    padding_free: bool = False  # SFT: a micro-batch is one row of tokens
    precompute: bool = False  # DPO: the reference's logprobs, so that it need not be in memory

    def __str__(self) -> str:
        extras = ", padding-free" * self.padding_free + ", reference precomputed" * self.precompute
        return f"micro-batch {self.micro_batch}{extras}"


def _columns(job: Job, tokenizer) -> list[dict]:
    rows = []
    for row in job.rows:
        (ids, scored), *other = sequences(tokenizer, job.method, row)
        if job.method == "rm":
            rows.append({"chosen_ids": ids, "rejected_ids": other[0][0]})
        elif job.method == "dpo":
            start = scored.index(True)
            rows.append(
                {"prompt_ids": ids[:start], "chosen_ids": ids[start:], "rejected_ids": other[0][0][start:]}
            )
        else:
            rows.append(
                {"input_ids": ids, "labels": [x if on else -100 for x, on in zip(ids, scored, strict=True)]}
            )
    steps = (rows[start : start + job.batch] for start in range(0, len(rows), job.batch))
    return [row for step in steps for row in sorted(step, key=lambda row: sum(map(len, row.values())))]


def build(job: Job, settings: Settings, folder: str, callbacks=(), **changes):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, PrinterCallback

    sft = trl.SFTTrainer, trl.SFTConfig, {"padding_free": settings.padding_free}
    trainer, config, own = {
        "dpo": (
            trl.DPOTrainer,
            trl.DPOConfig,
            {"beta": BETA, "precompute_ref_log_probs": settings.precompute},
        ),
        "rm": (trl.RewardTrainer, trl.RewardConfig, {}),
    }.get(job.method, sft)

    class Tokenised(trainer):
        reference_seconds = 0.0

        def _prepare_dataset(self, dataset, *args, **kwargs):
            return dataset

        def _precompute_ref_logps(self, *args, **kwargs):
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*args, **kwargs)
            self.reference_seconds += time.perf_counter() - start
            return dataset

    common = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": job.batch // settings.micro_batch,
        "activation_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "max_length": None,
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_steps": job.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear") if job.method == "lora" else None
    built = Tokenised(
        job.model,
        args=config(**common | own | changes),
        train_dataset=Dataset.from_list(_columns(job, tokenizer)),
        processing_class=tokenizer,
        callbacks=list(callbacks),
        peft_config=lora,
    )
    built.remove_callback(PrinterCallback)
    return built


def run(job: Job, settings: Settings) -> Result:
    from benchmarks.trl_clock import StepClock

    with tempfile.TemporaryDirectory() as folder:
        trainer = build(job, settings, folder, [clock := StepClock()])
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Result(clock.seconds, trainer.reference_seconds, peak_gb(), losses)
