"""The dense parameters' optimizer: the program's, or the user's own with its scheduler."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nestc_runtime.dense.state import packed, unpacked
from nestc_runtime.errors import OptimizerError, StateError
from nestc_runtime.spec import Call

MakeOptimizer = Callable[
    [list[tuple[str, nn.Parameter]]], Optimizer | tuple[Optimizer, LRScheduler | None]
]
"""From the dense parameters and their names to an optimizer, or to that and a scheduler."""

_OF_THE_LANGUAGE: Mapping[str, type[Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_MOST_NAMED = 5


class DenseOptimizer:
    """A torch optimizer whose state goes by the parameters' names. Every rank has a copy."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], call: Call, make: MakeOptimizer | None
    ) -> None:
        """`make` takes the place of the program's `call`."""
        self.is_own = make is not None
        self._names: dict[Tensor, str] = {x: name for name, x in parameters.items()}
        self.scheduler: LRScheduler | None = None
        if make is None:
            self.torch = _OF_THE_LANGUAGE[call.name](parameters.values(), **call.options)
            self.name = optimizer_name(call)
        else:
            self.torch, self.scheduler = _made_by(make, parameters)
            self._require_every_parameter()
            kinds = [type(x).__name__ for x in (self.torch, self.scheduler) if x is not None]
            self.name = f"a `dense_optimizer` of {' with '.join(kinds)}"

    @property
    def highest_lr(self) -> float:
        return max(float(group.get("lr") or 0) for group in self.torch.param_groups)

    def step(self, lr_factor: float) -> None:
        """The factor is for this step alone, so a scheduler sees only the rates that it has set."""
        groups = self.torch.param_groups if lr_factor != 1 else []
        rates = [(group, group["lr"]) for group in groups if group.get("lr") is not None]
        for group, lr in rates:
            group["lr"] = lr * lr_factor
        self.torch.step()
        for group, lr in rates:
            group["lr"] = lr
        self.torch.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Takes back what the steps inside do to the optimizer. The scheduler never sees them."""
        before, scheduler = copy.deepcopy(self.torch.state_dict()), self.scheduler
        self.scheduler = None
        try:
            yield
        finally:
            self.scheduler = scheduler
            self.torch.load_state_dict(before)

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """Each parameter's state. A plain number in it becomes a tensor."""
        return {
            name: {
                key: x if isinstance(x, Tensor) else torch.tensor(x)
                for key, x in self.torch.state.get(parameter, {}).items()
                if isinstance(x, Tensor | int | float)
            }
            for parameter, name in self._names.items()
        }

    def saved_state(self) -> dict[str, dict[str, Tensor]]:
        """Each parameter's whole state, as a checkpoint holds it."""
        return {
            name: {key: _packed(x) for key, x in self.torch.state.get(parameter, {}).items()}
            for parameter, name in self._names.items()
        }

    def restore_state(
        self, saved: Mapping[str, Mapping[str, Tensor]], only: Collection[str] | None = None
    ) -> None:
        """Replaces the state of all parameters, or `only` of some."""
        current = self.torch.state_dict()
        for place, name in enumerate(name for group in self._groups() for name in group):
            if only is None or name in only:
                current["state"].pop(place, None)
                if name in saved:
                    current["state"][place] = {k: unpacked(x) for k, x in saved[name].items()}
        self.torch.load_state_dict(current)

    def saved_settings(self) -> Tensor:
        """All else of the user's optimizer: its groups, their rates, and the scheduler's state."""
        state = self.torch.state_dict()
        return _packed(
            {
                "parameters": self._groups(),
                "param_groups": state["param_groups"],
                "shared": {key: x for key, x in state["state"].items() if isinstance(key, str)},
                "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            }
        )

    def check_settings(self, saved: Tensor) -> None:
        settings: Any = unpacked(saved)
        was, now = (
            {name: number for number, group in enumerate(groups) for name in group}
            for groups in (settings["parameters"], self._groups())
        )
        for name in (name for name in {**was, **now} if was.get(name) != now.get(name)):
            raise StateError(
                f"`{name}` is in parameter group {was.get(name)} in the checkpoint, but in group "
                f"{now.get(name)} of this `dense_optimizer`"
            )
        if (had := len(settings["parameters"])) != (has := len(self.torch.param_groups)):
            raise StateError(f"it has {had} parameter groups, but this `dense_optimizer` has {has}")

    def restore_settings(self, saved: Tensor) -> None:
        settings: Any = unpacked(saved)
        current = self.torch.state_dict()
        current["state"] |= settings["shared"]
        for group, was in zip(current["param_groups"], settings["param_groups"], strict=True):
            group |= {key: x for key, x in was.items() if key not in ("params", "param_names")}
        self.torch.load_state_dict(current)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(settings["scheduler"])

    def _groups(self) -> list[list[str]]:
        return [[self._names[x] for x in group["params"]] for group in self.torch.param_groups]

    def _require_every_parameter(self) -> None:
        held = {x for group in self.torch.param_groups for x in group["params"]}
        if foreign := held - self._names.keys():
            raise OptimizerError(
                f"the optimizer of `dense_optimizer` has {len(foreign)} parameters that are not "
                "the trainer's; build it from the `named_parameters` that the function is given"
            )
        if missed := [n for x, n in self._names.items() if x not in held or not x.requires_grad]:
            names = ", ".join(f"`{name}`" for name in missed[:_MOST_NAMED])
            more = f" and {len(missed) - _MOST_NAMED} more" if len(missed) > _MOST_NAMED else ""
            raise OptimizerError(
                f"the optimizer of `dense_optimizer` leaves out {names}{more}; give it every "
                "parameter, and put those that must not change in a group with `lr=0`"
            )


def optimizer_name(call: Call) -> str:
    """Its name, with the one option that needs state which a run without it has not kept."""
    return f"{call.name} with amsgrad" if call.options.get("amsgrad") else call.name


def _made_by(
    make: MakeOptimizer, parameters: Mapping[str, nn.Parameter]
) -> tuple[Optimizer, LRScheduler | None]:
    if not callable(make):
        raise OptimizerError(
            f"`dense_optimizer` must be a function, not {type(make).__name__}: for example, "
            "`lambda named: torch.optim.Adam([parameter for _, parameter in named])`"
        )
    made: object = make(list(parameters.items()))
    optimizer, scheduler = (
        made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    )
    if not (isinstance(optimizer, Optimizer) and isinstance(scheduler, LRScheduler | None)):
        given = " and ".join(type(x).__name__ for x in (optimizer, scheduler) if x is not None)
        raise OptimizerError(
            "`dense_optimizer` must give a torch optimizer, or that and its scheduler, "
            f"but it gave {given or None}"
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise OptimizerError(
            "ReduceLROnPlateau needs a metric, so the trainer cannot step it; have "
            "`dense_optimizer` give the optimizer alone, and step the scheduler in your loop"
        )
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise OptimizerError("the scheduler of `dense_optimizer` belongs to another optimizer")
    return optimizer, scheduler


def _packed(value: object) -> Tensor:
    try:
        return packed(value)
    except TypeError as error:
        raise StateError(
            f"the state of `dense_optimizer` holds {error}, but only tensors, numbers, text and "
            "None can be saved, in dicts, lists, tuples or sets"
        ) from None
