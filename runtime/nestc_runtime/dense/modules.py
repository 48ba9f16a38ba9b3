"""A user's own `module(...)`: loading it, calling it, and testing what cannot be proved of it.

Training is exact only if a module treats each sample alone and holds no randomness, unless its
options say otherwise.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import BatchNormBase, DropoutBase
from nestc_runtime.dense.compiling import is_exporting, uncompiled
from nestc_runtime.dense.graph import MicroBatch, Output
from nestc_runtime.dense.module_faults import (
    IF_RANDOM,
    IF_STATISTICS,
    Run,
    cut,
    find_fault,
    samples_in,
)
from nestc_runtime.dense.module_options import built, group_of, is_exact, set_options
from nestc_runtime.dense.precision import in_float32
from nestc_runtime.dense.seeds import seeded
from nestc_runtime.errors import ModuleError

_RETESTED_AT = frozenset(32 * 4**n for n in range(16))  # steps


tested: WeakSet[nn.Module] = WeakSet()
"""The modules that have passed their tests, and are not yet due for more."""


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
        module, options = built(constructor, keywords or {}, seed, statement)
    except Exception as error:
        raise _error(statement, f"cannot be built by `{path}`", cause=error) from error
    if not isinstance(module, nn.Module):
        raise _error(statement, f"must be a torch.nn.Module, but `{path}` gives {_show(module)}")
    set_options(module, options)
    for name, part in module.named_modules(prefix=statement):
        _refuse_known_layers(module, statement, name, part)
    return module


@in_float32
def call_module(
    module: nn.Module,
    statement: str,
    arguments: Sequence[Output],
    out: int,
    per_token: bool = False,
    batch: MicroBatch | None = None,
) -> Tensor:
    """`[samples, out]` or, if `per_token`, a row for each token of the first list it is given.

    A module with a `group` needs the `batch`, to find where its runs begin.
    """

    def run(module: nn.Module, arguments: Sequence[Output]) -> Tensor:
        lists = [argument for argument in arguments if isinstance(argument, tuple)]
        rows = len(lists[0][0]) if per_token else samples_in(arguments[0])
        return _run(module, statement, arguments, (rows, out))

    if group := group_of(module):
        if is_exporting():
            raise _error(
                statement, "has a `group`, so it is called in a loop over the batch's runs"
            )
        result, arguments = _on_each_run(module, arguments, run, group, batch)
    else:
        result = run(module, arguments)
    if module.training and is_exact(module) and module not in tested and samples_in(arguments[0]):
        test = torch.compiler.disable(find_fault)  # a decorator would slow the import
        if fault := test(module, statement, arguments, run, may_mix=bool(group)):
            raise _error(statement, *fault) from fault.cause
        tested.add(module)
    return result


def retest_if_due(graph: nn.Module, step: int) -> None:
    """Has its modules tested again at their next call, at steps that are ever further apart.

    A test waits for the device, but trained weights and other data may show what it missed.
    """
    if step in _RETESTED_AT:
        for module in graph.modules():
            tested.discard(module)


@uncompiled
def _on_each_run(
    module: nn.Module, arguments: Sequence[Output], run: Run, group: int, batch: MicroBatch | None
) -> tuple[Tensor, Sequence[Output]]:
    """The result, and the first run's arguments. A short run may lie anywhere among them."""
    places = batch.host_places if batch else None
    if places is None:
        places = torch.arange(samples_in(arguments[0]))
    sizes = (places // group).unique_consecutive(return_counts=True)[1].tolist() or [0]
    runs = list(zip(*(cut(argument, sizes) for argument in arguments), strict=True))
    return torch.cat([run(module, own) for own in runs]), runs[0]


def _refuse_known_layers(module: nn.Module, statement: str, name: str, part: nn.Module) -> None:
    kind = type(part).__name__
    if is_exact(module) and isinstance(part, DropoutBase) and part.p > 0:
        raise _error(statement, f"is random: `{name}` is a {kind}", IF_RANDOM)
    if is_exact(module) and isinstance(part, BatchNormBase):
        if not group_of(module):
            raise _error(statement, f"mixes samples: `{name}` is a {kind}", IF_STATISTICS)
        if part.track_running_stats:
            advice = f"give it `track_running_stats=False`, or {IF_STATISTICS}"
            raise _error(statement, f"keeps statistics: `{name}` is a {kind}", advice)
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


def _clone(argument: Output) -> Output:
    if isinstance(argument, tuple):
        return argument[0].clone(), argument[1].clone()
    return argument.clone()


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
