"""What a stage is told, and what stages leave for one another in the plan's buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints
from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.dense.graph import DenseGraph, MicroBatch, Output
from nestc_runtime.dense.pick_kernels import KernelsByWidth
from nestc_runtime.devices import Device
from nestc_runtime.fused.fusion import FusedPass
from nestc_runtime.model.dense import Sums, SumsShape
from nestc_runtime.plan import Kind, Operation, Plan
from nestc_runtime.routing.requests import Asked, Counts, Requests
from nestc_runtime.routing.staging import Staged
from nestc_runtime.spec import Pass, Spec
from nestc_runtime.tables.admission import Admission
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.placement import Placement
from nestc_runtime.training.learning_rate import lr_factor
from nestc_runtime.training.overflow import Limits
from nestc_runtime.training.stages.buckets import Buckets

Stage = TypeVar("Stage", bound=Callable[..., "Totals | None"])
STAGES: dict[Kind, Callable[..., "Totals | None"]] = {}


def stage_of(*kinds: Kind) -> Callable[[Stage], Stage]:
    """Makes a function the one that does the work of those kinds of operation."""

    def register(function: Stage) -> Stage:
        STAGES.update(dict.fromkeys(kinds, function))
        return function

    return register


@dataclass(frozen=True)
class Culprits:
    """What a rehearsal finds on one rank: weights and tables, as an error message calls them."""

    gradients: set[str] = field(default_factory=set)  # whose gradient is not finite
    updates: set[str] = field(default_factory=set)  # that the step would leave not finite


@dataclass(frozen=True)
class Setup:
    """All that stays the same throughout a run."""

    spec: Spec
    plan: Plan
    device: Device
    placement: Placement
    kernels: Sequence[GroupKernels]
    sums_shape: SumsShape
    pass_name: str  # one of `Spec.passes`
    first_step: int
    seed: int
    limits: Limits
    fused: FusedPass | None = None
    attention: KernelsByShape = field(default_factory=dict)
    masks: Callable[[MicroBatch], Sequence[Tensor]] = DenseGraph.masks
    admissions: Mapping[int, Admission] = field(default_factory=dict)  # by group
    rehearsal: Culprits | None = None  # if given, updates are only tried, and noted here
    picks: KernelsByWidth = field(default_factory=dict)
    buckets: Buckets = field(default_factory=Buckets)

    @property
    def training(self) -> bool:
        return self.pass_name == "train"

    @property
    def sample_group(self) -> int:
        """How many consecutive samples must stay on one rank. Only modules mix in inference."""
        return self.spec.sample_group if self.training else self.spec.module_group

    @cached_property
    def resident(self) -> list[int]:
        """The groups that stay on the device, and so need no cache."""
        return [number for number, group in enumerate(self.spec.groups) if group.is_resident]

    @property
    def only_launches(self) -> bool:
        """Whether a step leaves an accelerator's host nothing to compute or to wait for."""
        groups, plan = self.spec.groups, self.plan
        works_on_host = len(self.resident) < len(groups) or plan.reorders_samples
        waits = self.placement.copied or plan.of_kind(Kind.TRIAGE) or not plan.of_kind(Kind.COUNT)
        return self.training and not (works_on_host or waits)

    @cached_property
    def needs(self) -> Pass:
        return self.spec.passes[self.pass_name]

    @cached_property
    def measured_lists(self) -> list[str]:
        """The inputs whose lengths the dense pass reads."""
        lists = (each.name for each in self.spec.inputs_of(self.needs) if each.is_list)
        return [name for name in lists if name not in self.needs.summed]


@dataclass(frozen=True)
class Task:
    setup: Setup
    operation: Operation
    batch: int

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
    """The samples that this rank computes. With no batch, or a bad one, it has none."""

    columns: Columns
    has_batch: bool
    failure: BaseException | None
    given: int  # the samples that the loader gave, before any rebalance
    rebalance: Rebalance | None = None


@dataclass(frozen=True)
class Prefetched:
    local: LocalBatch
    staged: Staged
    loss_items: Sequence[int]  # how many samples or tokens each loss sums over on this rank
    kept: Mapping[int, Tensor]  # on the device, and in place of those, for each loss with a mask


@dataclass(frozen=True)
class Routed:
    """What this rank learns of the others' batches. Mappings are by group."""

    prefetched: Prefetched
    sent: Mapping[int, Counts]
    own: Mapping[int, Requests]  # of this rank to the owners,
    asked: Mapping[int, Asked]  # and of all ranks to this one
    first_place: int  # of this rank's samples in the global batch
    samples: int
    loss_items: Sequence[int]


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
    used_all: bool = False  # whether some micro-batch gave every dense parameter a gradient
    passes: int = 0  # how many micro-batches have had theirs
    buffers: list[Tensor] = field(default_factory=list)  # see `InexactBuffers.replaced_by`


class Verdict(NamedTuple):
    """All that the host must know of a step."""

    loss: Tensor  # not finite if any rank has failed
    own_loss: float  # this rank's term of it
    used: Sequence[bool]  # whether each dense parameter got a gradient
    is_finite: bool  # the loss and every gradient
    commits: bool  # they are also within the run's limits
    named_losses: Tensor
    grad_norm: Tensor  # one number before clipping, or none if the program does not clip


@dataclass(frozen=True)
class Totals:
    own: Partials
    sums: Sums  # the gradients already clipped
    scale: Tensor  # what clipping multiplies every gradient by
    failed: Tensor  # one flag on the device, by which updates skip a step that does not commit
    verdict: Callable[[], Verdict]  # it waits for the device
    results: Sequence[PartResult]

    @property
    def routed(self) -> Routed:
        return self.own.routed


@dataclass
class Cache:
    """One batch's rows of the groups that are not resident."""

    groups: Mapping[int, Rows]
    verdict: Callable[[], Verdict] | None = None  # of the step that has updated them
