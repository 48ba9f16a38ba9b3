"""A user's own `module(...)`: loading it, calling it, and testing what cannot be proved of it.

Training is exact only if a module treats each sample alone and holds no randomness.
"""

import copy
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import BatchNormBase, DropoutBase
from nestc_runtime.dense.graph import Output
from nestc_runtime.dense.precision import in_float32
from nestc_runtime.dense.seeds import seeded
from nestc_runtime.errors import ModuleError

# Of the largest output. Rounding differs with the batch's size, but by far less than this.
_TOLERANCE = 1e-3
_USE_DROPOUT = "use the language's own `dropout(x, p)`, whose mask no schedule changes"
_USE_BATCH_NORM = "use the language's own `batch_norm(x, group = n)`, which no schedule splits"

_tested: WeakSet[nn.Module] = WeakSet()


def load_module(
    seed: int, statement: str, path: str, keywords: Mapping[str, object] | None = None
) -> nn.Module:
    """Builds the class at `package.module:Class`, with the weights of that seed and statement."""
    try:
        # An import may draw random numbers, but only the first time, so it has a seed of its own.
        with seeded(seed, path):
            constructor = pkgutil.resolve_name(path)
    except Exception as error:
        advice = "install its package, or put its folder on PYTHONPATH"
        raise _error(statement, f"cannot be imported from `{path}`", advice, error) from error
    try:
        with seeded(seed, statement):
            module = constructor(**(keywords or {}))
    except Exception as error:
        raise _error(statement, f"cannot be built by `{path}`", cause=error) from error
    if not isinstance(module, nn.Module):
        raise _error(statement, f"must be a torch.nn.Module, but `{path}` gives {_show(module)}")
    for name, part in module.named_modules(prefix=statement):
        _refuse_known_layers(statement, name, part)
    return module


@in_float32
def call_module(
    module: nn.Module,
    statement: str,
    arguments: Sequence[Output],
    out: int,
    per_token: bool = False,
) -> Tensor:
    """`[samples, out]` or, if `per_token`, a row for each token of the first list it is given."""

    def run(module: nn.Module, arguments: Sequence[Output]) -> Tensor:
        lists = [argument for argument in arguments if isinstance(argument, tuple)]
        rows = len(lists[0][0]) if per_token else _samples(arguments[0])
        return _run(module, statement, arguments, (rows, out))

    result = run(module, arguments)
    if module.training and module not in _tested and _samples(arguments[0]) > 1:
        with torch.no_grad():
            _test(_stand_in(module), statement, arguments, run)
        _tested.add(module)
    return result


def _refuse_known_layers(statement: str, name: str, part: nn.Module) -> None:
    kind = type(part).__name__
    if isinstance(part, DropoutBase) and part.p > 0:
        raise _error(statement, f"is random: `{name}` is a {kind}", _USE_DROPOUT)
    if isinstance(part, BatchNormBase):
        raise _error(statement, f"mixes samples: `{name}` is a {kind}", _USE_BATCH_NORM)
    if any(map(nn.parameter.is_lazy, part.parameters(recurse=False))):
        advice = "give the layer its input width"
        raise _error(statement, f"has no weights yet: `{name}` is a {kind}", advice)


def _run(
    module: nn.Module, statement: str, arguments: Sequence[Output], shape: tuple[int, int]
) -> Tensor:
    try:
        # Copies, since the rest of the graph may read what the module changes in place.
        result = module(*map(_clone, arguments))
    except Exception as error:
        raise _error(statement, "failed", cause=error) from error
    if not isinstance(result, Tensor) or result.shape != shape or result.dtype != torch.float32:
        problem = f"must return a float32 tensor of shape {list(shape)}, but gave {_show(result)}"
        advice = "`out` is its width, and it has a row for each sample unless `per = token`"
        raise _error(statement, problem, advice)
    return result


def _test(
    module: nn.Module,
    statement: str,
    arguments: Sequence[Output],
    run: Callable[[nn.Module, Sequence[Output]], Tensor],
) -> None:
    """Runs the module twice on the whole micro-batch, and then on its halves.

    It is not given a forked generator: restoring the global one would rewind a data loader on
    another thread, and a module that passes draws nothing.
    """
    before = {name: buffer.clone() for name, buffer in module.named_buffers(statement)}
    whole = run(module, arguments)
    for name, buffer in module.named_buffers(statement):
        if name in before and not _agree(before[name], buffer, tolerance=0):
            raise _error(statement, f"keeps statistics: `{name}` changes", _USE_BATCH_NORM)
    if not _agree(whole, run(module, arguments), _TOLERANCE):
        raise _error(statement, "is random: one batch gave two results", _USE_DROPOUT)
    try:
        halves = [run(module, half) for half in zip(*map(_halve, arguments), strict=True)]
    except ModuleError as error:
        problem = "mixes samples: it works on a batch, but not on half of it"
        raise _error(statement, problem, _USE_BATCH_NORM, error.__cause__ or error) from error
    if not _agree(whole, torch.cat(halves), _TOLERANCE):
        problem = "mixes samples: a batch and its two halves gave different results"
        raise _error(statement, problem, _USE_BATCH_NORM)


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy, so that the test leaves no trace, unless the module is one that cannot be copied."""
    try:
        return copy.deepcopy(module)
    except Exception:
        return module


def _agree(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    largest = float(a.nan_to_num(0, 0, 0).abs().max()) if tolerance and a.numel() else 0.0
    return torch.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True)


def _samples(argument: Output) -> int:
    return len(argument[1] if isinstance(argument, tuple) else argument)


def _clone(argument: Output) -> Output:
    if isinstance(argument, tuple):
        return argument[0].clone(), argument[1].clone()
    return argument.clone()


def _halve(argument: Output) -> tuple[Output, Output]:
    half = _samples(argument) // 2
    if isinstance(argument, Tensor):
        return argument[:half], argument[half:]
    values, lengths = argument
    cut = int(lengths[:half].sum())
    return (values[:cut], lengths[:half]), (values[cut:], lengths[half:])


def _show(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return f"an object of type {type(value).__name__}"


def _error(
    statement: str, problem: str, advice: str | None = None, cause: BaseException | None = None
) -> ModuleError:
    message = f"the module of `{statement}` {problem}"
    if cause is not None:
        message += f" ({type(cause).__name__}: {cause})"
    return ModuleError(f"{message}; {advice}" if advice else message)
