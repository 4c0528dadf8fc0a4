"""Loss and gradient beside TRL's trainers, on a real model and the same batch."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from benchmarks.supervised import with_coppice, with_trl
from benchmarks.supervised.workloads import Job
from tests.runs import turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HISTORY = [turn("user", "Name a tree."), turn("assistant", "Hazel."), turn("user", "Why that one?")]
CHATS = [
    {"messages": HISTORY[:2]},
    {"messages": [*HISTORY, turn("assistant", "It grows back when it is cut.")]},
]
PAIRS = [
    {"prompt": prompt, "chosen": [turn("assistant", chosen)], "rejected": [turn("assistant", rejected)]}
    for prompt, chosen, rejected in [
        (HISTORY[:1], "An oak.", "An old grey stone."),
        (HISTORY, "It has nuts.", "No."),
    ]
]


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.last = {name: each.grad.clone() for name, each in model.named_parameters()}


@pytest.mark.parametrize("method", ["sft", "dpo", "rm"])
def test_loss_and_gradient_equal_trls(workdir, gradients, method):
    """DPO takes two steps, as at the first its policy is its reference."""
    job = Job(MODEL, method, {"sft": CHATS, "dpo": PAIRS * 2, "rm": PAIRS}[method], batch=2)
    if method == "rm":  # both start from the same head
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).save_pretrained("start")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained("start")
        job = replace(job, model="start")
    # Plain descent: Adam would blow the rounding of a tiny gradient up to a whole step.
    sgd = ["~policy.optimizer.kwargs", "policy.optimizer={name: torch.optim.SGD, kwargs: {lr: 2e-3}}"]
    ours = with_coppice.run(job, *sgd, "policy.max_grad_norm=null")
    theirs = Gradients()
    trainer = with_trl.build(
        job, with_trl.Settings(2), "trl", [theirs], optim="sgd", learning_rate=2e-3, max_grad_norm=0
    )
    trainer.train()
    assert ours.losses == pytest.approx(
        [x["loss"] for x in trainer.state.log_history if "loss" in x], rel=1e-3
    )
    assert method != "dpo" or ours.losses[1] < 0.9 * ours.losses[0]
    assert gradients[-1].keys() == theirs.last.keys()
    for name, expected in theirs.last.items():
        assert (gradients[-1][name] - expected).norm() <= 2e-3 * expected.norm(), name
