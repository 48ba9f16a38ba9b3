"""A checked program: names resolved, ranges expanded, constants folded, defaults filled in.

Every name is an ASCII identifier, though perhaps one of Python's keywords.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, cast

from nestc_dsl.source import Span

Constant: TypeAlias = "int | float | bool | str | tuple[Constant, ...] | None"
Options: TypeAlias = Mapping[str, Constant]
InputKind: TypeAlias = Literal["id", "ids", "float", "floats", "float_list"]
DType: TypeAlias = Literal["fp32", "fp16", "bf16"]
Store: TypeAlias = Literal["auto", "memory", "device", "disk"]
Shard: TypeAlias = Literal["rows", "table", "replicated"]
Send: TypeAlias = Literal["rows", "sums"]


@dataclass(frozen=True)
class Call:
    """An optimizer, initializer or learning-rate schedule, with every option filled in."""

    name: str
    options: Options
    span: Span | None = field(default=None, compare=False, repr=False)  # None for a default


@dataclass(frozen=True)
class Input:
    name: str
    kind: InputKind
    size: int  # the `max` of ids, the n of floats, or 1
    missing: float | None
    hash: int | None
    span: Span = field(compare=False, repr=False)
    column: str | int | None = None  # of a data file, by name or by number from 1
    separator: str | None = None
    padding: int | None = None
    positive: tuple[str, ...] | None = None
    stride: int | None = None

    @property
    def is_list(self) -> bool:
        return self.kind in ("ids", "float_list")


@dataclass(frozen=True)
class Table:
    name: str
    rows: int | None  # None is `dynamic`
    dim: int
    init: Call
    optimizer: Call  # its own, or else `train.sparse`
    dtype: DType
    store: Store  # its own, or else the schedule's
    shard: Shard | None  # its own, or else the schedule's; None leaves the choice to the compiler
    send: Send | None
    frozen: bool
    evict_after: int | None
    span: Span = field(compare=False, repr=False)
    rounding: Literal["nearest", "stochastic"] = "nearest"
    admit_after: int = 1


@dataclass(frozen=True)
class Ids:
    """An id input, less some tokens at each end of every list, or only the last of those left."""

    input: str
    drop_first: int = 0
    drop_last: int = 0
    last: bool = False

    @property
    def dropped(self) -> int:
        return self.drop_first + self.drop_last


@dataclass(frozen=True)
class Vector:
    """The type of `width` floats for each sample, or for each token of the list `tokens`."""

    width: int
    tokens: Ids | None = None


@dataclass(frozen=True)
class Index:
    """The type of an id expression: one id for each sample, or for each token of `tokens`."""

    ids: Ids
    tokens: Ids | None = None  # `ids` itself if that is a list, or the list that they are made from


@dataclass(frozen=True)
class Number:
    """The type of a constant operand. A whole number that no float holds stays an `int`."""

    value: float
    tokens: None = None


Type: TypeAlias = Vector | Index | Number


@dataclass(frozen=True, eq=False)
class Node:
    """One operation of the dense graph. Nodes compare and hash by identity.

    `op` is a key of `nestc_dsl.operations.OPERATIONS`, which describes each.
    """

    op: str
    args: tuple["Node", ...] = field(repr=False)
    options: Options
    type: Type
    statement: str | None  # the graph statement that holds it, and so names its parameters
    aligned: tuple[tuple[Ids, Ids], ...]  # lists whose lengths it needs equal, checked at run time
    span: Span = field(repr=False)
    keywords: Mapping[str, "Node"] = field(default_factory=dict, repr=False)  # the last of `args`
    like: "Node | None" = field(default=None, repr=False)  # the node whose parameters it uses

    @property
    def operands(self) -> tuple["Node", ...]:
        """Its arguments other than `keywords`."""
        return self.args[: len(self.args) - len(self.keywords)]

    @property
    def module_group(self) -> int | None:
        """A module's `group`, though it may turn out to be a keyword of its constructor."""
        group = self._module_keyword("group")
        return group if type(group) is int and group > 0 else None

    @property
    def is_exact(self) -> bool:
        return self._module_keyword("exact") is not False

    def _module_keyword(self, name: str) -> object:
        return dict(cast(Iterable[tuple[str, object]], self.options.get("keywords", ()))).get(name)


@dataclass(frozen=True)
class Loss:
    """A term of the loss: `weight` times the mean of `node` over its samples or tokens."""

    node: Node
    weight: float
    span: Span = field(repr=False)
    name: str | None = None


@dataclass(frozen=True)
class Metric:
    """`node.op` is the kind of metric, and `node.args` are what it scores."""

    name: str
    node: Node
    span: Span = field(repr=False)


@dataclass(frozen=True)
class Output:
    name: str
    node: Node
    span: Span = field(repr=False)


@dataclass(frozen=True)
class Train:
    batch: int
    sparse: Call
    dense: Call  # the options are keywords of the torch optimizer of that name
    clip_norm: float | None
    lr_schedule: Call | None
    autocast: bool = False
    compile: bool = False
    spans: Mapping[str, Span] = field(default_factory=dict, compare=False, repr=False)
    tf32: bool = False


@dataclass(frozen=True)
class Schedule:
    """What the program asks of the scheduler. None leaves the choice to the compiler."""

    lookahead: int | None = None
    micro_batches: int | None = None
    cluster: Literal["keys", "none"] | None = None
    staleness: int = 0
    early_rows: bool | None = None
    balance: Literal["tokens", "none"] = "none"
    groups: int = 1
    store: Store = "auto"
    shard: Shard | None = None
    send: Send | None = None
    fuse: bool | None = None
    merge_repeats: bool = True
    spans: Mapping[str, Span] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class ModuleSize:
    """What lies inside a program's modules, which the compiler cannot see for itself."""

    parameters: int = 0
    layers: int = 0


@dataclass(frozen=True)
class Program:
    name: str
    inputs: tuple[Input, ...]
    tables: tuple[Table, ...]
    nodes: tuple[Node, ...]  # each after its arguments; losses, metrics and unused values too
    values: Mapping[str, Node]  # the result of each graph statement that is not a constant
    losses: tuple[Loss, ...]
    metrics: tuple[Metric, ...]
    outputs: tuple[Output, ...]
    train: Train
    schedule: Schedule
    span: Span = field(repr=False)  # of the pipeline's name
    overrides: Mapping[str, str] = field(default_factory=dict, compare=False)  # from `--set`
    module_size: ModuleSize = field(default_factory=ModuleSize, compare=False)

    @property
    def sample_group(self) -> int:
        """Runs of this many consecutive samples must never be split."""
        sizes = (node.options.get("group") for node in self.nodes)
        return math.lcm(*(size for size in sizes if isinstance(size, int)))

    @property
    def modules(self) -> tuple[str, ...]:
        """The "package.module:Class" of each of the user's modules, in order of first use."""
        paths = (str(node.options["path"]) for node in self.nodes if "path" in node.options)
        return tuple(dict.fromkeys(paths))

    @property
    def given_up(self) -> tuple[str, ...]:
        """A sentence for each module with `exact = false`, for the proof and for reports."""
        return tuple(
            f"`{node.statement}` has `exact = false`, so results depend on the number of ranks and "
            "micro-batches, as under DDP with gradient accumulation; its rows are no staler for it"
            for node in self.nodes
            if not (node.is_exact or node.like)
        )

    def needed_by(self, roots: Iterable[Node], given: Collection[Node] = ()) -> tuple[Node, ...]:
        """The roots and what they are computed from, in order, going no further than `given`."""
        return needed_by(roots, self.nodes, given)


def needed_by(
    roots: Iterable[Node], nodes: Sequence[Node], given: Collection[Node] = ()
) -> tuple[Node, ...]:
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed and node not in given:
            needed.update(node.args)
    return tuple(node for node in nodes if node in needed)
