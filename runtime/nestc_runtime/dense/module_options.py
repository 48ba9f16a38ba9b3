"""`exact` and `group`, the keywords by which a `module(...)` may mix samples.

A constructor may have keywords of those names too, and the compiler cannot import it to look. So
it passes them on with all the others, and they are told apart here.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import nn

from nestc_runtime.dense.seeds import seeded
from nestc_runtime.errors import ModuleError
from nestc_runtime.spec import Spec

_EXACT, _GROUP = "_nestc_exact", "_nestc_group"  # attributes, so that a copy of a module has them


def built(
    constructor: Callable[..., object], keywords: Mapping[str, object], seed: int, statement: str
) -> tuple[object, dict[str, object]]:
    """The module, and its options. A `group` that the constructor takes is not one of them."""
    options = {key: value for key, value in keywords.items() if _is_option(key, value)}
    parameters = inspect.signature(constructor).parameters if options else {}
    unnamed = [key for key in options if key not in parameters]
    # One with `**keywords` may use them, or pass them on to a class that refuses them.
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    withheld = [] if takes_any else unnamed
    while True:
        try:
            with seeded(seed, statement):
                module = constructor(**{k: x for k, x in keywords.items() if k not in withheld})
            return module, {k: x for k, x in options.items() if k == "exact" or k in withheld}
        except TypeError as error:
            if not (suspects := [key for key in unnamed if key not in withheld]):
                raise
            withheld += [key for key in suspects if repr(key) in str(error)] or suspects


def set_options(module: nn.Module, options: Mapping[str, object]) -> None:
    if "group" in options:
        setattr(module, _GROUP, options["group"])
    if options.get("exact") is False:
        allow_inexact(module)


def allow_inexact(module: nn.Module) -> None:
    """Lets a layer of a dense graph mix samples, draw at random and change its buffers."""
    for name, part in module.named_modules(prefix=type(module).__name__):
        if isinstance(part, nn.SyncBatchNorm):
            raise ModuleError(
                f"`{name}` is a SyncBatchNorm, whose exchanges would cross the pipeline's own; "
                "use a BatchNorm1d"
            )
    setattr(module, _EXACT, False)


def is_exact(module: nn.Module) -> bool:
    return getattr(module, _EXACT, True)


def group_of(module: nn.Module) -> int | None:
    return getattr(module, _GROUP, None)


def with_module_groups(spec: Spec, graph: nn.Module) -> Spec:
    """The spec, with the runs of samples that the graph's modules turn out to need."""
    group = math.lcm(*filter(None, map(group_of, graph.children())))
    return replace(spec, module_group=group, sample_group=math.lcm(spec.sample_group, group))


def _is_option(key: str, value: object) -> bool:
    if key == "group":
        return type(value) is int and value > 0
    return key == "exact" and isinstance(value, bool)
