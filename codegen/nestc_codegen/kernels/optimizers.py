"""The sparse optimizers. Each is one function here, from which both back ends are written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nestc_runtime.spec import Call, State


@dataclass(frozen=True)
class Rule:
    """An update, as Python statements in float32 with `+ - * /`, `sqrt` and `gate`.

    `for_row` runs once and sees `lr`, the row state and the gradient's `squared_norm`. Then
    `for_columns` sees all those, the column state, `weight` and `gradient`. The two mappings name
    the variable that holds each state.
    """

    for_columns: Sequence[str]
    for_row: Sequence[str] = ()
    column_state: Mapping[str, State] = field(default_factory=dict)
    row_state: Mapping[str, State] = field(default_factory=dict)
    for_step: Sequence[str] = ()  # runs before the launch, in float64; sees `lr` and `step`
    l2: float = 0.0  # this much of the weights is in `gradient`, and so in its norm

    @property
    def state(self) -> dict[str, State]:
        """Column state comes first, which keeps it aligned."""
        return {**self.column_state, **self.row_state}

    @property
    def state_width(self) -> int:
        return sum(state.width for state in self.state.values())

    @property
    def first_columns(self) -> dict[str, int]:
        """Where each variable begins in a row of state."""
        widths = [state.width for state in self.state.values()]
        return {variable: sum(widths[:place]) for place, variable in enumerate(self.state)}


def sgd(dim: int) -> Rule:
    return Rule(for_columns=["weight -= lr * gradient"])


def adagrad(dim: int, eps: float, initial_accumulator_value: float) -> Rule:
    return Rule(
        column_state={"squares": State("sum", dim, float(initial_accumulator_value))},
        for_columns=[
            "squares += gradient * gradient",
            f"spread = sqrt(squares) + {eps}",
            "weight -= lr * (gradient / spread)",
        ],
    )


def adam(dim: int, betas: Sequence[float], eps: float) -> Rule:
    """As `torch.optim.SparseAdam`, which adds `eps` before it corrects the bias."""
    beta1, beta2 = betas
    return Rule(
        column_state={"mean": State("exp_avg", dim), "squares": State("exp_avg_sq", dim)},
        for_step=[f"lr *= (1 - {beta2}**step) ** 0.5", f"lr /= 1 - {beta1}**step"],
        for_columns=[
            f"mean += (1 - {beta1}) * (gradient - mean)",
            "square = gradient * gradient",
            f"squares += (1 - {beta2}) * (square - squares)",
            f"spread = sqrt(squares) + {eps}",
            "weight -= lr * (mean / spread)",
        ],
    )


def rowwise_adagrad(dim: int, eps: float) -> Rule:
    return Rule(
        row_state={"squares": State("sum", 1)},
        for_row=[f"squares += squared_norm / {dim}.0", f"rate = lr / (sqrt(squares) + {eps})"],
        for_columns=["weight -= rate * gradient"],
    )


def ftrl(dim: int, l1: float, beta: float, l2: float = 0.0) -> Rule:
    """FTRL-Proximal: Algorithm 1 of McMahan et al. (2013), whose alpha is `lr`."""
    return Rule(
        column_state={"linear": State("z", dim), "squares": State("n", dim)},
        for_step=[
            "if lr == 0:",
            "    return  # a schedule's end, where the rule would divide by 0",
        ],
        for_columns=[
            "before = sqrt(squares)",
            "squares += gradient * gradient",
            "root = sqrt(squares)",
            "linear += gradient - (root - before) / lr * weight",
            f"above = linear - {l1}",
            f"below = -linear - {l1}",
            "shrunk = gate(below, below) - gate(above, above)",
            f"curvature = ({beta} + root) / lr + {l2}",
            "weight = gate(curvature, shrunk / curvature)",
        ],
    )


OPTIMIZERS: Mapping[str, Callable[..., Rule]] = {
    rule.__name__: rule for rule in (sgd, adagrad, adam, rowwise_adagrad, ftrl)
}


def rule_of(optimizer: Call, dim: int) -> Rule:
    """The learning rate is left out: it is an argument of every launch."""
    options = {name: value for name, value in optimizer.options.items() if name != "lr"}
    rule = OPTIMIZERS[optimizer.name]
    l2 = 0.0 if rule is ftrl else options.pop("l2", 0.0)  # FTRL has an `l2` of its own
    return replace(rule(dim, **options), l2=l2)


def state_of(optimizer: Call, dim: int) -> tuple[State, ...]:
    """The columns of state that each row carries, in their order in `Rows.state`."""
    return tuple(rule_of(optimizer, dim).state.values())
