"""The seconds that a TRL trainer spends in its steps."""

import time

from transformers import TrainerCallback


class StepClock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *args, model, optimizer, **kwargs):
        # Coppice makes Adam's state at set-up. Do the same here, so that step 1 is like any other.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.grad = parameter.new_zeros(parameter.shape)
        optimizer.step()
        for state in optimizer.state.values():
            state["step"].zero_()
        model.zero_grad()

    def on_step_begin(self, *args, **kwargs):
        self.seconds.append(-time.perf_counter())

    def on_step_end(self, *args, **kwargs):
        self.seconds[-1] += time.perf_counter()
