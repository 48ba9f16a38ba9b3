"""How large a gradient may be before an update could leave a value that is not finite.

Adding less than half of a type's widest spacing to a finite number gives a finite number, however
large that number is. So a bound on the gradients clears a step without a look at any weight. A step
beyond the bound is not refused: it is rehearsed on copies, and refused only if those overflow.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nestc_runtime.devices import Device
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.spec import Call, Spec
from nestc_runtime.tables.rows import DTYPES

ROW_SCALE = 2.0**-32
"""Bounds on the rows' gradients are scaled by this, so that their sum over ranks stays finite."""
_SAFE_TO_SQUARE = 2.0**48  # also for a sum of squares over a row, or over a step for `clip_norm`
_LOST_WHEN_SQUARED = 2.0**-56


@dataclass(frozen=True)
class Limits:
    """A step commits only if each of `Sums.checked` is below its limit in magnitude."""

    values: tuple[float, ...]
    tensor: Tensor  # the same, on the device

    @classmethod
    def of(cls, device: Device, rows: float = math.inf, dense: float = math.inf) -> Self:
        """The defaults pass whatever is finite."""
        tensor = torch.tensor(
            [math.inf, *[rows * ROW_SCALE] * 2, *[dense] * 2], dtype=torch.float32
        )
        with device.blocking():
            return cls(tuple(tensor.tolist()), tensor.to(device.location))


def measure_range(values: Tensor, out: Tensor) -> None:
    """The least and the greatest value, in one pass. Both are NaN if any value is."""
    if len(values):
        least, greatest = out.unbind()
        torch.aminmax(values, out=(least, greatest))


def safe_row_gradient(spec: Spec) -> float:
    trained = [group for group in spec.groups if not group.frozen]
    if spec.lr_schedule and any((x.optimizer.name, x.dtype) == ("ftrl", "fp16") for x in trained):
        return 0.0  # FTRL's weights grow with its rate, whatever the gradient
    limits = (_safe_gradient(x.optimizer, DTYPES[x.dtype], x.dim) for x in trained)
    return min(limits, default=math.inf)


def safe_dense_gradient(spec: Spec, dense: DenseModel) -> float:
    """With momentum or weight decay this reads the weights, and holds until a step exceeds it."""
    optimizer = spec.dense_optimizer
    if dense.optimizer and dense.optimizer.is_own:  # its rule is unknown, so SGD's must do
        optimizer = Call("sgd", {"lr": dense.optimizer.highest_lr})
    options = optimizer.options
    momentum, decay = options.get("momentum", 0), options.get("weight_decay", 0)
    has_half = any(parameter.dtype == torch.float16 for parameter in dense.parameters)
    if momentum >= 1 or has_half:
        return 0.0
    # The gradient, the decay, the old momentum and Nesterov's term each get a quarter.
    limit = _safe_gradient(optimizer, torch.float32, 1) * (1 - momentum) / 4
    carried = [parameter.detach() * decay for parameter in dense.parameters if decay]
    carried += [x for kept in dense.optimizer_state().values() for x in kept.values() if momentum]
    return limit if all(bool((x.abs() < limit).all()) for x in carried) else 0.0


def _safe_gradient(optimizer: Call, dtype: torch.dtype, dim: int) -> float:
    """No learning-rate schedule raises the rate, so `lr` is the highest."""
    lr, room = optimizer.options["lr"], torch.finfo(dtype).max * torch.finfo(dtype).eps / 4
    if optimizer.name == "ftrl":  # it moves a weight by at most `lr`, and divides by that
        return _SAFE_TO_SQUARE * min(lr, 1) if lr < room else 0.0
    if lr * optimizer.options.get("weight_decay", optimizer.options.get("l2", 0)) > 1:
        return 0.0  # such a decay overshoots, and can make a weight grow
    if optimizer.name == "sgd":
        return min(_SAFE_TO_SQUARE, room / lr if lr else math.inf)
    return _SAFE_TO_SQUARE if lr * _largest_move(optimizer, dim) < room else 0.0


def _largest_move(optimizer: Call, dim: int) -> float:
    """How far an adaptive optimizer can move a weight in one step, at a rate of 1."""
    eps: float = optimizer.options["eps"]
    if eps < torch.finfo(torch.float32).tiny:
        return math.inf  # a gradient of 0 gives 0 / 0
    move = math.sqrt(dim) if optimizer.name == "rowwise_adagrad" else 1.0
    if "betas" in optimizer.options:
        first, second = optimizer.options["betas"]
        if first**2 < second:  # by the Cauchy-Schwarz inequality
            move = 1 / math.sqrt((1 - second) * (1 - first**2 / second))
        else:
            move = math.sqrt(torch.finfo(torch.float32).max) / eps / (1 - first)
    return move * (1 + _LOST_WHEN_SQUARED / eps)
