"""The models that some workloads need, made from the benchmark's own and kept in a folder."""

from pathlib import Path

from benchmarks.grpo import shop


def reward_model(model: str, folder: Path) -> str:
    """With a random head, which costs what a trained one does."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    if not (path := folder / "reward_model").exists():
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(path)
        AutoTokenizer.from_pretrained(model).save_pretrained(path)
    return str(path)


def tool_caller(model: str, folder: Path) -> str:
    """Tuned to make the task's calls, under a template that TRL can parse."""
    from trl.chat_template_utils import qwen2_5_chat_template

    import coppice

    if not (path := folder / "tool_caller").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tools.jinja").write_text(qwen2_5_chat_template, encoding="utf-8")
        overrides = [
            f"policy.tokenizer.chat_template='{folder}/tools.jinja'",
            "policy={train_global_batch_size: 1, optimizer: {kwargs: {lr: 1e-4}}}",
            f"checkpointing={{checkpoint_dir: '{folder}/tuning', save_period: 100, save_optimizer: false}}",
            f"logger.log_dir='{folder}/logs'",
        ]
        rows = [shop.demonstration(1000 + 137 * number) for number in range(30)]
        coppice.export(coppice.run("sft", model=model, train=rows, overrides=overrides).model_path, path)
    return str(path)
