"""A micro-batch's lookups, each made when it is asked for, and the way back for their gradients."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.routing.owned import GroupUse
from nestc_runtime.spec import Group
from nestc_runtime.tables.kernels import GroupKernels


class _Bags:
    """One group's bags: those of all its lookups, end to end."""

    def __init__(self, use: GroupUse, group: Group, kernels: GroupKernels, rows: Tensor) -> None:
        self.use, self.group, self.kernels, self.rows = use, group, kernels, rows
        self.uses = use.uses
        self.edges = list(accumulate(use.sizes, initial=0))

    @cached_property
    def gradient(self) -> Tensor:
        return self.rows.new_empty(self.edges[-1], self.group.dim)

    def pool(self, first: int, stop: int) -> Tensor:
        values, (items, starts) = self.rows.new_empty(stop - first, self.group.dim), self.use.bags
        self.kernels.pool(self.rows, Jagged(items, starts[first : stop + 1]), values)
        return values


@dataclass(frozen=True)
class Run:
    """Consecutive bags of one group."""

    bags: _Bags
    first: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.first

    @property
    def home(self) -> Tensor:
        """Where their gradient must end up."""
        return self.bags.gradient[self.first : self.stop]


@dataclass(frozen=True)
class InPlace:
    """A lookup that a kernel reads from among the received rows, so that it is never copied."""

    run: Run
    leaf: Tensor  # stands for it in autograd's graph, and is the memory for its gradient

    def __len__(self) -> int:
        return len(self.run)

    @property
    def rows(self) -> Tensor:
        return self.run.bags.rows

    @cached_property
    def offsets(self) -> Tensor:
        items, starts = self.run.bags.use.bags
        return items.index_select(0, starts[self.run.first : self.run.stop])

    def move_gradients(self, rows: Tensor) -> None:
        """Says in which of the leaf's rows each token's gradient will be, if not in its own."""
        bags, first, stop = self.run.bags, self.run.first, self.run.stop
        moved = torch.arange(bags.edges[-1], device=rows.device)
        torch.add(rows, first, out=moved[first:stop])
        bags.uses = Jagged(moved.index_select(0, bags.uses.values), bags.uses.starts)


class Lookups:
    """Each of `Pass.lookups` must be asked for exactly once, by its place there."""

    def __init__(
        self,
        uses: Mapping[int, GroupUse],
        groups: Sequence[Group],
        kernels: Sequence[GroupKernels],
        rows: Tensor,
    ) -> None:
        self.leaves: list[Tensor] = []
        self.homes: dict[Tensor, Tensor] = {}  # for a kernel to write a stack's gradient to
        self._asked: list[Run] = []
        self._runs: dict[int, Run] = {}
        for group, use in uses.items():
            bags = _Bags(use, groups[group], kernels[group], rows)
            for place, first, stop in zip(use.lookups, bags.edges, bags.edges[1:], strict=False):
                self._runs[place] = Run(bags, first, stop)

    def everything(self) -> list[Tensor]:
        return self.take(range(len(self._runs)))

    def take(self, places: Iterable[int]) -> list[Tensor]:
        """One launch for all that lie side by side."""
        wanted = list(places)
        found: dict[int, Tensor] = {}
        ordered = sorted(wanted, key=lambda place: (self._runs[place].bags.use.lookups[0], place))
        for run, members in self._joined(ordered):
            sizes = [len(self._runs[place]) for place in members]
            leaf = self._leaf(run, run.bags.pool(run.first, run.stop))
            found.update(zip(members, leaf.split(sizes) if sizes[1:] else [leaf], strict=True))
        return [found[place] for place in wanted]

    def stack(self, places: Iterable[int]) -> Tensor:
        """`[lookups, samples, dim]`, of lookups that have one vector for each sample."""
        blocks = []
        for run, members in self._joined(places):
            shape = len(members), -1, run.bags.group.dim
            blocks.append(self._leaf(run, run.bags.pool(run.first, run.stop).view(shape)))
            self.homes[blocks[-1]] = run.home.view(shape)
        return torch.cat(blocks) if blocks[1:] else blocks[0]

    def in_place(self, place: int) -> InPlace:
        run = self._runs[place]
        return InPlace(run, self._leaf(run, run.home))

    def reduce(self, gradients: Sequence[Tensor | None], row_gradients: Tensor) -> None:
        """Adds the gradients of `leaves` to those of the distinct rows."""
        found: dict[_Bags, list[tuple[Run, Tensor | None]]] = {}
        for run, gradient in zip(self._asked, gradients, strict=True):
            found.setdefault(run.bags, []).append((run, gradient))
        for bags, parts in found.items():
            if any(gradient is not None for _, gradient in parts):
                bags.kernels.reduce(_whole(bags, parts), bags.uses, row_gradients, bags.use.vectors)

    def _leaf(self, run: Run, values: Tensor) -> Tensor:
        leaf = values.detach()
        if torch.is_grad_enabled() and not run.bags.group.frozen:
            self._asked.append(run)
            self.leaves.append(leaf.requires_grad_())
        return leaf

    def _joined(self, places: Iterable[int]) -> Iterator[tuple[Run, list[int]]]:
        groups: list[list[int]] = []
        for place in places:
            run, before = self._runs[place], self._runs[groups[-1][-1]] if groups else None
            if before is None or (before.bags, before.stop) != (run.bags, run.first):
                groups.append([])
            groups[-1].append(place)
        for members in groups:
            head, tail = self._runs[members[0]], self._runs[members[-1]]
            yield Run(head.bags, head.first, tail.stop), members


def _whole(bags: _Bags, parts: Sequence[tuple[Run, Tensor | None]]) -> Tensor:
    """The gradient of all of a group's bags, with no copy of what is already in its place."""
    if len(parts) == 1 and (only := parts[0][1]) is not None:
        return only.contiguous().view(-1, bags.group.dim)
    for run, gradient in parts:
        home = run.home
        if gradient is None:
            home.zero_()
        elif gradient.data_ptr() != home.data_ptr():
            home.view(gradient.shape).copy_(gradient)
    return bags.gradient
