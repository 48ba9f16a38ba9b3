"""What a stage is told, and what stages leave for one another in the plan's buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints
from nestc_runtime.core.keys import KeySet
from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.dense.graph import Output
from nestc_runtime.fused.fusion import FusedPass
from nestc_runtime.model.dense import Sums, SumsShape
from nestc_runtime.plan import Operation, Plan
from nestc_runtime.routing.requests import Requests
from nestc_runtime.routing.staging import Staged
from nestc_runtime.spec import Pass, Spec
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.placement import Placement
from nestc_runtime.training.engine.memory import Memory
from nestc_runtime.training.learning_rate import lr_factor

Cache = Mapping[int, Rows]
"""By group: the rows that `Gradients.places` index."""


@dataclass(frozen=True)
class Setup:
    """All that stays the same throughout a run."""

    spec: Spec
    plan: Plan
    placement: Placement
    kernels: Sequence[GroupKernels]
    sums_shape: SumsShape
    pass_name: str  # one of `Spec.passes`
    first_step: int
    seed: int
    fused: FusedPass | None = None
    attention: KernelsByShape = field(default_factory=dict)

    @property
    def training(self) -> bool:
        return self.pass_name == "train"

    @property
    def run(self) -> int:
        """How many consecutive samples must stay on one rank. Only training mixes samples."""
        return self.spec.sample_group if self.training else 1

    @property
    def resident(self) -> list[int]:
        """The groups that stay on the device, and so need no cache."""
        return [number for number, group in enumerate(self.spec.groups) if group.store == "device"]

    @property
    def needs(self) -> Pass:
        return self.spec.passes[self.pass_name]


@dataclass(frozen=True)
class Task:
    setup: Setup
    operation: Operation
    batch: int
    scratch: Memory  # for what it copies to or from the device and shares with no other

    @property
    def micro_batch(self) -> int:
        assert self.operation.number is not None
        return self.operation.number

    @property
    def step(self) -> int:
        return self.setup.first_step + self.batch

    @property
    def lr_factor(self) -> float:
        return lr_factor(self.setup.spec.lr_schedule, self.step + 1)

    @property
    def name(self) -> str:
        """The batch, as an error message calls it."""
        setup = self.setup
        return f"step {self.step}" if setup.training else f"{setup.pass_name}, batch {self.batch}"


@dataclass(frozen=True)
class Rebalance:
    """How one batch's samples moved between the ranks, as this one sees it."""

    order: Ints  # those that it was given, in the order in which they left
    sent: Ints  # how many went to each rank,
    received: Ints  # and came from each
    places: Ints  # of those that came, counted from the first that it was given


@dataclass(frozen=True)
class LocalBatch:
    """The samples that this rank computes: those of its batch, unless there was a deal."""

    columns: Columns
    has_batch: bool
    failure: BaseException | None
    given: int  # samples in its batch
    deal: Rebalance | None = None


@dataclass(frozen=True)
class StagedBatch:
    """This rank's part of a global batch. With no batch, or a bad one, it has no samples."""

    staged: Staged
    has_batch: bool
    failure: BaseException | None
    samples: int  # that it was given
    loss_items: Sequence[int]  # how many samples or tokens each loss sums over here
    deal: Rebalance | None


@dataclass(frozen=True)
class Routed:
    """What this rank learns of the others' shares."""

    own: Requests  # of this rank to the owners,
    asked: Requests  # and of all ranks to this one
    unions: Mapping[int, KeySet]  # by group with other copies: the rows that any of them uses
    has_batch: bool  # on this rank
    first_place: int  # of this rank's samples in the global batch
    samples: int
    loss_items: Sequence[int]
    deal: Rebalance | None

    def rows_of(self, group: int) -> Ints:
        """Those of this rank's rows that the batch uses, perhaps repeated."""
        return self.unions[group].keys if group in self.unions else self.asked.rows_of(group)


@dataclass(frozen=True)
class PartResult:
    """One micro-batch's metric arguments or outputs, on the host."""

    samples: Tensor  # their places, as in `Part.samples`
    values: Mapping[str, Output | tuple[Tensor, ...]]


@dataclass
class Partials:
    sums: Sums
    routed: Routed
    results: dict[int, PartResult] = field(default_factory=dict)
    failure: BaseException | None = None


@dataclass(frozen=True)
class Totals:
    sums: Sums  # the gradients already clipped
    loss: Tensor  # a copy on the host, which the user may keep
    used: Sequence[bool]  # whether each dense parameter got a gradient
    scale: Tensor  # what clipping multiplies every gradient by
    routed: Routed
    results: Sequence[PartResult]
