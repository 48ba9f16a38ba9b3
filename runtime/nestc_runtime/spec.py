"""What the runtime knows of a program. A generated package holds one `Spec`, as a literal."""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

PACKAGE_VERSION = 1  # rises with each release that adds to `nestc_runtime.generated`
DType = Literal["fp32", "fp16", "bf16"]
RANK = "rank"  # the pass that gives the outputs from cached prefixes
Precision = Literal["fp32", "tf32", "bf16"]  # what a matrix product rounds its factors to
TABLES_SHARE_OF_DEVICE = 0.5  # of its memory, for those whose `store` is left to nestc
SUM_CHUNK = 256  # a Triton kernel adds up a longer list in chunks of this many, side by side
_Lengths = TypeVar("_Lengths", bound=Any)
GAP_BUCKETS = 128  # of a bias by time gap: two for each doubling of a 64-bit gap


@dataclass(frozen=True)
class Call:
    """An optimizer, initializer or learning-rate schedule, with every option filled in."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Input:
    """One column of a batch."""

    name: str
    kind: Literal["id", "ids", "float", "floats", "float_list"]  # the last is `floats(max = n)`
    size: int = 1  # the `max` of a list, or the n of floats
    missing: float | None = None
    hash: int | None = None
    label: bool = False  # floats that a loss or metric reads as 0 or 1
    column: str | int | None = None  # of a data file, by name or by number from 1; else `name`
    separator: str | None = None  # what alone splits a list's cell
    padding: int | None = None  # dropped from a list, before `size` and `hash` apply
    positive: tuple[str, ...] | None = None  # the texts that read as 1; any other reads as 0
    stride: int | None = None  # a list that is too long loses a multiple of this from its start

    @property
    def is_list(self) -> bool:
        return self.kind in ("ids", "float_list")

    def kept(self, lengths: _Lengths) -> _Lengths:
        """How many values are kept of lists of these lengths, in an array or a tensor."""
        stride, excess = self.stride or 1, cast(Any, lengths - self.size).clip(min=0)
        return cast(_Lengths, lengths + -excess // stride * stride)


@dataclass(frozen=True)
class Table:
    """One embedding table. Its width, optimizer and storage are its group's."""

    name: str
    rows: int | None  # None is `dynamic`: any 64-bit id. Such a table is alone in its group
    init: Call
    evict_after: int | None = None  # a dynamic row is gone once this many steps have not used it
    admit_after: int = 1  # an id has no dynamic row until this many steps have used it


@dataclass(frozen=True)
class State:
    """Columns of optimizer state that each row carries."""

    name: str
    width: int
    initial: float = 0.0


@dataclass(frozen=True)
class Group:
    """Tables that differ only in rows and initial values. They share storage and launches."""

    dim: int
    optimizer: Call
    state: tuple[State, ...]
    tables: tuple[Table, ...]
    dtype: DType = "fp32"  # of the weights; optimizer state is always fp32
    # "auto" is the device, unless the plan or the ranks at hand have no room there.
    store: Literal["auto", "memory", "device", "disk"] = "memory"
    frozen: bool = False  # no gradient, update or write-back; `optimizer` is never applied
    shard: Literal["rows", "table", "replicated"] = "rows"
    send: Literal["rows", "sums"] = "rows"
    rounding: Literal["nearest", "stochastic"] = "nearest"  # of 16-bit weights, in an update

    @property
    def is_resident(self) -> bool:
        """Whether it stays on the device, and so needs no cache."""
        return self.store in ("auto", "device")

    @property
    def state_width(self) -> int:
        return sum(state.width for state in self.state)


@dataclass(frozen=True)
class Ids:
    """An id input, less some tokens at each end of every list, or only the last of those left."""

    input: str
    drop_first: int = 0
    drop_last: int = 0
    last: bool = False


@dataclass(frozen=True)
class Lookup:
    """Rows that the dense graph receives: one for each id or, if pooled, each sample's sum."""

    table: str
    ids: Ids
    pooled: bool = False


@dataclass(frozen=True)
class Target:
    """Ids that the dense graph reads as numbers: classes, or with no bound, such as timestamps."""

    ids: Ids
    classes: int | None = None
    floats: bool = False  # or else it is a list of floats, which travels as ids do


@dataclass(frozen=True)
class Label:
    """A float input that must lie from 0 to 1, except where the input `mask` is 0."""

    input: str
    mask: str | None = None


@dataclass(frozen=True)
class Draw:
    """A step's negatives. `Ids` may name them as if an input, and every micro-batch gets all."""

    name: str
    rows: int
    count: int | None = None  # None is each row once


@dataclass(frozen=True)
class Derived:
    """Ids that are made from inputs as a batch is read. `Ids` may name them as if an input."""

    name: str
    call: Call  # `bucketize` or `hash_cross`
    sources: tuple[Ids, ...]  # the inputs, floats too, or earlier derived ids
    tokens: Ids | None = None  # there is one for each token of this list or, with none, each sample
    repeated: tuple[Ids, ...] = ()  # the sources whose one id a sample goes with each of its tokens
    floats: bool = False  # its source is a list of floats


@dataclass(frozen=True)
class Cost:
    """Work that a sample brings: `each`·n + `squared`·n² for its n tokens, or with none, `each`."""

    tokens: Ids | None
    each: int
    squared: int = 0
    against: Ids | None = None  # candidates meet the m tokens of this history: n·m, in place of n²


@dataclass(frozen=True)
class Pass:
    """What training, evaluation or prediction needs of a batch; `predict` needs no label."""

    inputs: tuple[str, ...]
    lookups: tuple[Lookup, ...] = ()
    targets: tuple[Target, ...] = ()
    aligned: tuple[tuple[Ids, Ids], ...] = ()  # lists combined token by token: equal in length
    draws: tuple[Draw, ...] = ()
    costs: tuple[Cost, ...] = ()  # by which a plan with `balance` deals the samples
    labels: tuple[Label, ...] = ()
    derived: tuple[Derived, ...] = ()
    summed: tuple[str, ...] = ()  # lists that are only summed, so the dense pass needs no lengths


@dataclass(frozen=True)
class Loss:
    """A term of the loss: a mean over the global batch's samples, or over a list's tokens."""

    weight: float = 1.0
    tokens: Ids | None = None
    name: str | None = None
    masked: bool = False  # it counts only those that its mask keeps; see `Spec.masks`


@dataclass(frozen=True)
class Metric:
    name: str
    kind: str
    table: str | None = None  # whose rows it ranks
    k: int = 0
    grouped: bool = False  # an `auc` with `by`


@dataclass(frozen=True)
class TopK:
    """Makes an output the ids of a table's k best rows, for queries of width `dim`."""

    table: str
    dim: int
    k: int


@dataclass(frozen=True)
class Prediction:
    name: str
    width: int
    per_token: bool = False
    top_k: TopK | None = None
    follows: str | None = None  # the list whose tokens those are


@dataclass(frozen=True)
class Prefix:
    """A block's keys and values of a history, which nothing of a ranking request reaches."""

    block: str  # the statement's name
    tokens: Ids
    lists: tuple[str, ...]  # the inputs that it reads token by token; it reads any others whole
    extend: str  # the pass that adds the tokens of those lists to a past
    layers: int
    heads: int
    dim: int  # of one head
    timed: bool = False

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.dim * 4 + 8 * self.timed


@dataclass(frozen=True)
class Spec:
    name: str
    inputs: tuple[Input, ...]
    groups: tuple[Group, ...]
    train: Pass
    evaluate: Pass
    predict: Pass
    losses: tuple[Loss, ...]
    metrics: tuple[Metric, ...]
    outputs: tuple[Prediction, ...]
    batch: int
    dense_optimizer: Call  # the options are keywords of the torch optimizer of that name
    clip_norm: float | None = None
    autocast: bool = False  # training's matrix products are in bfloat16
    compile: bool = False  # training's dense pass goes through torch.compile
    lr_schedule: Call | None = None
    sample_group: int = 1  # runs of this many consecutive samples are never split
    copies: int = 1  # of the tables, each on its own group of ranks; see `copies_on`
    masks: Pass | None = None  # what `Dense.masks` reads of a training batch, if a loss has a mask
    further_passes: Mapping[str, Pass] = field(default_factory=dict)
    prefixes: tuple[Prefix, ...] = ()  # with any, there is a pass `RANK`
    tf32: bool = False  # training's float32 matrix products may round their factors to TF32
    module_group: int = 1  # runs that modules mix, in every pass; see `with_module_groups`
    given_up: tuple[str, ...] = ()  # a sentence for each module with `exact = false`

    @property
    def precision(self) -> Precision:
        """Of training's matrix products. Every other pass is in float32."""
        return "bf16" if self.autocast else "tf32" if self.tf32 else "fp32"

    @property
    def passes(self) -> dict[str, Pass]:
        """Everything that the model can compute from a batch, by name."""
        usual = {"train": self.train, "evaluate": self.evaluate, "predict": self.predict}
        return {**usual, **self.further_passes}

    def inputs_of(self, needs: Pass) -> tuple[Input, ...]:
        """The inputs that a pass reads, in their declared order."""
        names = set(needs.inputs)
        return tuple(declared for declared in self.inputs if declared.name in names)


def copies_on(ranks: int, asked: int) -> int:
    """The most copies, up to those asked for, among which the ranks divide evenly."""
    return next(copies for copies in range(min(asked, ranks), 0, -1) if ranks % copies == 0)


def whole_table_owners(spec: Spec, ranks: int) -> dict[str, int]:
    """Which rank of a copy holds each table with `shard = table`.

    The busiest table goes first, and each goes to the rank with the least work so far.
    """
    sizes = {declared.name: declared.size for declared in spec.inputs}
    uses: Counter[str] = Counter()
    for lookup in spec.train.lookups:
        uses[lookup.table] += sizes.get(lookup.ids.input, 1)
    whole = [
        (uses[table.name] * group.dim, (table.rows or 0) * group.dim, table.name)
        for group in spec.groups
        for table in group.tables
        if group.shard == "table"
    ]
    span = ranks // copies_on(ranks, spec.copies)
    least_busy, owners = [(0, 0, rank) for rank in range(min(span, len(whole)))], {}
    for work, size, name in sorted(whole, reverse=True):
        had_work, had_size, owners[name] = heapq.heappop(least_busy)
        heapq.heappush(least_busy, (had_work + work, had_size + size, owners[name]))
    return owners
