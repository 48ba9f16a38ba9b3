"""Experiments that show whether a user's module mixes samples or is random.

Weights and inputs that start at zero can hide either fault until training has moved them. So the
experiments run as things are, and again with noise on both.
"""

import copy
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nestc_runtime.dense.graph import Output
from nestc_runtime.errors import ModuleError

Run = Callable[[nn.Module, Sequence[Output]], Tensor]

_NOT_EXACT = "or give the module `exact = false`, to train it as DDP would"
IF_RANDOM = f"use the language's own `dropout(x, p)`, whose mask no schedule changes, {_NOT_EXACT}"
IF_STATISTICS = f"use the language's own `batch_norm(x, group = n)`, {_NOT_EXACT}"
_IF_MIXING = f"with `group = n` it is called on each run of n samples; or {IF_STATISTICS}"
# Of the largest output. Rounding differs with the batch's size, but by far less than this.
_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 1e-2
_FEWEST_SAMPLES = 8  # a smaller batch is repeated before it gets its noise
_TRIES_IF_IT_DRAWS = 64  # a module may skip a layer only now and then


class Fault(NamedTuple):
    problem: str
    advice: str
    cause: BaseException | None = None


def find_fault(
    module: nn.Module, statement: str, arguments: Sequence[Output], run: Run, may_mix: bool = False
) -> Fault | None:
    """It leaves no trace in a sound module. One that `may_mix` is given only these very samples.

    The module is not given a forked generator: restoring the global one would rewind a data loader
    on another thread, and a module that passes draws nothing.
    """
    module, noise = _stand_in(module), torch.Generator().manual_seed(0)
    with torch.no_grad():
        if samples_in(arguments[0]) > 1 and (
            found := _in_results(module, statement, arguments, run, may_mix)
        ):
            return found
    copies = 1 if may_mix else -(-_FEWEST_SAMPLES // samples_in(arguments[0]))
    noisy = [_with_noise(argument, copies, noise) for argument in arguments]
    # A module may refuse values that training would never give it, which shows nothing.
    with _moved(module, noise), suppress(ModuleError, RuntimeError):
        with torch.no_grad():
            found = _in_results(module, statement, noisy, run, may_mix)
        return found or _in_gradients(module, noisy, run, noise, may_mix)
    return None


def samples_in(argument: Output) -> int:
    return len(argument[1] if isinstance(argument, tuple) else argument)


def cut(argument: Output, sizes: list[int]) -> Sequence[Output]:
    """Into parts with those numbers of samples."""
    if isinstance(argument, Tensor):
        return argument.split_with_sizes(sizes)
    values, lengths = argument
    tokens = [int(part.sum()) for part in lengths.cpu().split(sizes)]
    return list(zip(values.split(tokens), lengths.split(sizes), strict=True))


def _in_results(
    module: nn.Module, statement: str, arguments: Sequence[Output], run: Run, may_mix: bool
) -> Fault | None:
    """Runs the module on the whole batch more than once, and then on its halves."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers(statement)}
    generators = _generator_states()
    whole = run(module, arguments)
    tries = 1 if _generator_states() == generators else _TRIES_IF_IT_DRAWS
    for name, buffer in module.named_buffers(statement):
        if name in before and not _agree(before[name], buffer, tolerance=0):
            return Fault(f"keeps statistics: `{name}` changes", IF_STATISTICS)
    if not all(_agree(whole, run(module, arguments), _TOLERANCE) for _ in range(tries)):
        return Fault("is random: one batch gave two results", IF_RANDOM)
    if may_mix:
        return None
    try:
        halves = _on_halves(module, arguments, run)
    except ModuleError as error:
        problem = "mixes samples: it works on a batch, but not on half of it"
        return Fault(problem, _IF_MIXING, error.__cause__ or error)
    if not _agree(whole, halves, _TOLERANCE):
        problem = "mixes samples: a batch and its two halves gave different results"
        return Fault(problem, _IF_MIXING)
    return None


@torch.enable_grad()
def _in_gradients(
    module: nn.Module, arguments: Sequence[Output], run: Run, noise: torch.Generator, may_mix: bool
) -> Fault | None:
    """A straight-through estimator or a hook can do in the backward pass what no result shows."""
    leaves = [x for x in map(_values, arguments) if x.requires_grad and x.numel()]
    whole = run(module, arguments)
    if not (leaves and whole.requires_grad):
        return None
    weights = torch.randn(whole.shape, generator=noise, device="cpu").to(whole)

    def gradients(result: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(result, leaves, weights, materialize_grads=True)

    first = gradients(whole)
    if any(map(_mostly_differ, first, gradients(run(module, arguments)))):
        return Fault("is random: one batch gave two gradients", IF_RANDOM)
    if may_mix:
        return None
    if any(map(_mostly_differ, first, gradients(_on_halves(module, arguments, run)))):
        problem = "mixes samples: a batch and its two halves gave different gradients"
        return Fault(problem, _IF_MIXING)
    return None


def _on_halves(module: nn.Module, arguments: Sequence[Output], run: Run) -> Tensor:
    return torch.cat([run(module, half) for half in zip(*map(_halve, arguments), strict=True)])


@contextmanager
def _moved(module: nn.Module, noise: torch.Generator) -> Iterator[None]:
    """Gives the trained weights noise of an ordinary initial size. Gates and scales only grow."""
    kept = {x: x.data for x in module.parameters() if x.requires_grad and x.numel()}
    try:
        for parameter, data in kept.items():
            drawn = torch.rand(data.shape, generator=noise, device="cpu")
            fan_in = data.numel() // len(data) if data.ndim > 1 else 1
            shift = (2 * drawn - 1) / fan_in**0.5 if fan_in > 1 else 0.1 + drawn / 4
            parameter.data = data + shift.to(data)
        yield
    finally:
        for parameter, data in kept.items():
            parameter.data = data


def _with_noise(argument: Output, copies: int, noise: torch.Generator) -> Output:
    """Data that differs between samples is left as it is, since a module may rely on its range."""
    given = _values(argument)
    values = given.detach().repeat(copies, 1)
    if given.requires_grad or bool((values == values[:1]).all()):
        values += torch.rand(values.shape, generator=noise, device="cpu").to(values) / 2
    values.requires_grad_(given.requires_grad)
    return (values, argument[1].repeat(copies)) if isinstance(argument, tuple) else values


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy, unless the module is one that cannot be copied."""
    try:
        return copy.deepcopy(module)
    except Exception:
        return module


def _generator_states() -> object:
    """Those of the host. A change may be another thread's doing, so it proves nothing."""
    of_numpy = pickle.dumps(np.random.get_state(legacy=False))
    return torch.get_rng_state().tolist(), random.getstate(), of_numpy


def _agree(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    largest = float(a.nan_to_num(0, 0, 0).abs().max()) if tolerance and a.numel() else 0.0
    return torch.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True)


def _mostly_differ(a: Tensor, b: Tensor) -> bool:
    """Rounding can tip a ReLU in a few rows, and is all there is to a gradient that cancels."""
    a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    allowed = _GRADIENT_TOLERANCE * a.abs().amax(1).clamp(min=_GRADIENT_TOLERANCE)
    return int(((a - b).abs().amax(1) > allowed).sum()) > len(a) / 2


def _values(argument: Output) -> Tensor:
    return argument[0] if isinstance(argument, tuple) else argument


def _halve(argument: Output) -> Sequence[Output]:
    """The first has an odd size where it can, so that the cut also parts neighbours in a pair."""
    samples = samples_in(argument)
    half = samples // 2 | (samples > 4)
    return cut(argument, [half, samples - half])
