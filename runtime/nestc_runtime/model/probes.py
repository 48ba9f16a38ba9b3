"""A call of each table kernel on random rows, and the torch operations that it replaces.

`nestc doctor` compares the two, and the device benchmark times them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from nestc_runtime.core.jagged import Jagged
from nestc_runtime.core.tensors import map_tensors, tensors_in
from nestc_runtime.devices.base import Device
from nestc_runtime.spec import Group
from nestc_runtime.tables.kernels import GroupKernels, Rows
from nestc_runtime.tables.rows import DTYPES

_LONGEST_LIST = 3


@dataclass(frozen=True)
class Probe:
    kernel: str
    arguments: tuple[object, ...]
    in_torch: Callable[..., None]
    traffic: int  # the bytes of rows that it must read and write, indices aside

    def agrees(self, kernels: GroupKernels) -> bool:
        """Whether both leave the same values, within the rounding of the narrowest type."""
        ours, theirs = (map_tensors(Tensor.clone, self.arguments) for _ in range(2))
        getattr(kernels, self.kernel)(*ours)
        self.in_torch(*theirs)
        floats = [tensor for tensor in tensors_in(ours) if tensor.is_floating_point()]
        tolerance = max(1e-4, *(4 * torch.finfo(tensor.dtype).eps for tensor in floats))
        pairs = zip(tensors_in(ours), tensors_in(theirs), strict=True)
        return all(a.allclose(b, rtol=tolerance, atol=tolerance) for a, b in pairs)


def probes(group: Group, table_rows: int, count: int, device: Device) -> list[Probe]:
    """Each works on `count` rows, or on lists of that many in all, of a `rowwise_adagrad` group."""
    dim, place, generator = group.dim, device.location, torch.Generator().manual_seed(0)

    def distinct(among: int, many: int = count) -> Tensor:
        return torch.randperm(among, generator=generator)[:many].to(place)

    def rows(many: int) -> Rows:
        weights = torch.rand(many, dim, dtype=DTYPES[group.dtype], device=place)
        return Rows(weights, torch.rand(many, group.state_width, device=place))

    ends = torch.randint(1, _LONGEST_LIST + 1, (count,), generator=generator).cumsum(0)
    starts = torch.cat([ends.new_zeros(1), ends[ends < count], ends.new_tensor([count])]).to(place)
    lists = len(starts) - 1
    table, flat = rows(table_rows), torch.rand(count * dim, device=place)
    vectors, scale = torch.rand(count, dim, device=place), torch.full((1,), 0.5, device=place)
    index, slots, sums_at = distinct(table_rows), distinct(count), distinct(count, lists) * dim
    in_flat = Jagged(slots * dim, starts)
    plain, wide, stored = _InTorch(group), 4 * dim, dim * table.weights.itemsize
    whole = stored + 4 * group.state_width
    calls: dict[str, tuple[int, *tuple[object, ...]]] = {
        "copy": (2 * count * whole, table, index, rows(count), slots),
        "gather": (count * (stored + wide), table.weights, index, flat, slots * dim),
        "gather_sums": (
            *(count * stored + lists * wide, table.weights),
            *(Jagged(index, starts), flat, sums_at),
        ),
        "pool": ((count + lists) * wide, flat, in_flat, vectors[:lists]),
        "reduce": ((count + 2 * lists) * wide, vectors, Jagged(slots, starts), flat, sums_at),
        "squared_norms": (count * wide, flat, in_flat, scale.new_zeros(lists)),
        "update": (
            *(count * wide + 2 * lists * whole, table, index[:lists]),
            *(flat, in_flat, scale, 0.1, 1),
        ),
    }
    return [Probe(name, call[1:], getattr(plain, name), call[0]) for name, call in calls.items()]


class _InTorch:
    """`GroupKernels`, for flat buffers that hold rows of one width."""

    def __init__(self, group: Group) -> None:
        self._dim, self._eps = group.dim, group.optimizer.options["eps"]

    def copy(self, source: Rows, index: Tensor, target: Rows, target_index: Tensor) -> None:
        for origin, destination in zip(source, target, strict=True):
            destination.index_copy_(0, target_index, origin.index_select(0, index))

    def gather(self, weights: Tensor, index: Tensor, flat: Tensor, offsets: Tensor) -> None:
        self._put(flat, offsets, weights.index_select(0, index))

    def gather_sums(self, weights: Tensor, lists: Jagged, flat: Tensor, offsets: Tensor) -> None:
        self._put(flat, offsets, _sums(weights, lists))

    def pool(self, flat: Tensor, bags: Jagged, out: Tensor) -> None:
        out.copy_(self._sums_at(flat, bags))

    def reduce(self, gradients: Tensor, uses: Jagged, flat: Tensor, offsets: Tensor) -> None:
        flat.view(-1, self._dim).index_add_(0, offsets // self._dim, _sums(gradients, uses))

    def squared_norms(self, flat: Tensor, arrivals: Jagged, out: Tensor) -> None:
        torch.sum(self._sums_at(flat, arrivals).square_(), 1, out=out)

    def update(
        self,
        rows: Rows,
        index: Tensor,
        flat: Tensor,
        arrivals: Jagged,
        scale: Tensor,
        lr: float,
        step: int,
        keys: Tensor | None = None,
    ) -> None:
        gradient = self._sums_at(flat, arrivals).mul_(scale)
        squares = rows.state.index_select(0, index).add_(gradient.square().mean(1, keepdim=True))
        rows.state.index_copy_(0, index, squares)
        weights = rows.weights.index_select(0, index).float()
        weights.addcdiv_(gradient, squares.sqrt_().add_(self._eps), value=-lr)
        rows.weights.index_copy_(0, index, weights.to(rows.weights.dtype))

    def _put(self, flat: Tensor, offsets: Tensor, rows: Tensor) -> None:
        flat.view(-1, self._dim).index_copy_(0, offsets // self._dim, rows.float())

    def _sums_at(self, flat: Tensor, lists: Jagged) -> Tensor:
        return _sums(flat.view(-1, self._dim), Jagged(lists.values // self._dim, lists.starts))


def _sums(rows: Tensor, lists: Jagged) -> Tensor:
    return embedding_bag(lists.values, rows, lists.starts, mode="sum", include_last_offset=True)
