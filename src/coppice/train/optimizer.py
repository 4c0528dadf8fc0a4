"""The weight update: gradient clipping, one of torch's fused optimizers, and the learning-rate schedule."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from coppice.config import MegatronSchedule, OptimizerPlan, PolicyConfig, Stage
from coppice.errors import RunError


@dataclass(frozen=True)
class OptimizerState:
    """All that a resumed run needs. The tensors are the optimizer's own, not copies."""

    tensors: dict[str, Tensor]  # by "<parameter index>.<name>", such as "3.exp_avg"
    ticks: int


class Optimizer:
    """Updates the parameters that require a gradient. `horizon` is the number of ticks in the whole run."""

    def __init__(self, parameters: Iterable[Parameter], policy: PolicyConfig, horizon: int) -> None:
        self._plan = policy.optimizer_plan
        self._max_norm = policy.grad_clip
        self._horizon = horizon
        self._ticks = 0
        decayed: list[Parameter] = []
        spared: list[Parameter] = []
        for parameter in filter(lambda parameter: parameter.requires_grad, parameters):
            if parameter.dtype.itemsize < 4:
                raise ValueError(
                    f"small updates round away in {parameter.dtype}: keep the weights in float32"
                )
            (decayed if self._plan.decay_vectors or parameter.ndim > 1 else spared).append(parameter)
        self._parameters = decayed + spared
        groups = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
        self._inner = getattr(torch.optim, self._plan.name)(groups, **self._plan.kwargs, fused=True)
        self._allocate()

    def _allocate(self) -> None:
        """Make the state now, by an update of size 0, so that the first step needs what every step needs."""
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._update(0.0)
        for tensor in self.state_dict().tensors.values():
            tensor.zero_()

    @property
    def lr(self) -> float:
        """The rate of the next update."""
        return learning_rate(self._plan, self._ticks, self._horizon)

    def tick(self) -> None:
        """Advance the schedule: once a training step, however many updates the step holds."""
        self._ticks += 1

    def step(self) -> float:
        """Clip, update and free the gradients. Returns their norm before clipping."""
        norm = _global_norm([_gradient(parameter) for parameter in self._parameters])
        if not math.isfinite(norm):
            raise RunError(
                f"the gradient's norm is {norm}, so the weights were left as they were. "
                "Look for extreme rewards, or lower the learning rate."
            )
        # A fused kernel divides each gradient by `grad_scale` as it reads it, so clipping costs no pass.
        excess = 0.0 if self._max_norm is None else (norm + 1e-6) / self._max_norm
        self._inner.grad_scale = torch.tensor(excess, dtype=torch.float32) if excess > 1 else None
        self._update(self.lr)
        return norm

    def _update(self, rate: float) -> None:
        for group in self._inner.param_groups:
            group["lr"] = rate
        self._inner.step()
        self._inner.zero_grad(set_to_none=True)

    def state_dict(self) -> OptimizerState:
        states = self._inner.state_dict()["state"]
        tensors = {f"{index}.{name}": value for index in states for name, value in states[index].items()}
        return OptimizerState(tensors, self._ticks)

    def load_state_dict(self, state: OptimizerState) -> None:
        """Continue from a state of the same parameters. The settings stay those of the recipe."""
        shapes = {str(index): parameter.shape for index, parameter in enumerate(self._parameters)}
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.tensors.items():
            index, _, name = key.partition(".")
            # The fused kernels trust these sizes.
            if index not in shapes or value.shape != (() if name == "step" else shapes[index]):
                raise RunError(f"the saved optimizer state does not fit this model: {key} is {value.shape}")
            states[int(index)][name] = value
        self._inner.load_state_dict(self._inner.state_dict() | {"state": states})
        self._ticks = state.ticks


def _gradient(parameter: Parameter) -> Tensor:
    """Give the parameter a gradient that is laid out as it is, which the fused CPU kernels take on trust."""
    if parameter.grad is None:  # momentum and decay act even when the batch had nothing to teach
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.stride() != parameter.stride():
        parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    return parameter.grad


def _global_norm(gradients: list[Tensor]) -> float:
    # Rows first, at no extra cost: on a CPU, one float32 sum over an embedding matrix is off by 0.1% or more.
    row_norms = [torch.linalg.vector_norm(gradient, dim=-1) for gradient in gradients]
    return torch.nn.utils.get_total_norm(row_norms).item()


def learning_rate(plan: OptimizerPlan, step: int, horizon: int) -> float:
    """The rate after `step` ticks."""
    peak, schedule = plan.kwargs["lr"], plan.schedule
    if isinstance(schedule, MegatronSchedule):
        return _megatron_rate(schedule, peak, step, horizon)
    if not schedule.stages:
        return peak
    starts = (0, *schedule.milestones)
    index = bisect_right(starts, step) - 1
    return _stage_rate(schedule.stages[index], peak, step - starts[index])


def _stage_rate(stage: Stage, peak: float, step: int) -> float:
    kwargs = stage.kwargs
    if stage.name == "CosineAnnealingLR":
        return _cosine(peak, kwargs["eta_min"], step / kwargs["T_max"])
    if stage.name == "ConstantLR":
        return peak * kwargs["factor"] if step < kwargs["total_iters"] else peak
    return peak * _ramp(kwargs["start_factor"], kwargs["end_factor"], step, kwargs["total_iters"])


def _megatron_rate(schedule: MegatronSchedule, peak: float, step: int, horizon: int) -> float:
    warmup, end = schedule.warmup_iters, schedule.decay_iters or horizon
    if step <= warmup or schedule.decay_style == "constant":
        return _ramp(schedule.warmup_init, peak, step, warmup)
    if step >= end:
        return schedule.min_lr
    return _cosine(peak, schedule.min_lr, (step - warmup) / (end - warmup))


def _ramp(start: float, end: float, step: int, steps: int) -> float:
    return end if step >= steps else start + (end - start) * step / steps


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
