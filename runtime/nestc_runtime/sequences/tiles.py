"""Scores queries against keys a tile at a time, so that no matrix of scores is ever kept.

The backward pass computes each tile again. Memory follows the tokens, and one tile.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from nestc_runtime.core.internals import check_sizes
from nestc_runtime.dense.lists import Lists
from nestc_runtime.dense.precision import in_float32


class TileSize(NamedTuple):
    floats: int  # in a tile's largest tensor
    rows: int  # of one list's queries; causal tiles waste half a square of these
    waste: int  # floats of padding that take as long as one more tile


ON_CPU = TileSize(floats=1 << 19, rows=128, waste=1 << 15)  # about what a core's cache holds
ON_DEVICE = TileSize(floats=1 << 25, rows=1024, waste=1 << 24)  # where a tile costs its launches


def tile_size(lists: Lists) -> TileSize:
    return ON_CPU if lists.on_cpu else ON_DEVICE


class Tile(NamedTuple):
    """Some queries of each of several lists, and the keys that each list's queries meet."""

    queries: Tensor  # [lists, a]; a short list repeats its last
    results: Tensor  # [lists, a]: the same, but padding is one past the last query of all
    keys: Tensor  # [lists, b]


class Bundle(NamedTuple):
    """Lists of nearly one length, padded to the longest of them."""

    lists: Tensor
    tokens: Tensor  # as `Tile.queries`
    results: Tensor
    rows: int  # of each list in a tile

    def tiles(self, keys: Tensor | None = None) -> Iterator[Tile]:
        """Without `keys`, a tile's are the lists' own tokens, up to its last query."""
        for first in range(0, self.tokens.shape[1], self.rows):
            rows = slice(first, first + self.rows)
            met = self.tokens[:, : rows.stop] if keys is None else keys
            yield Tile(self.tokens[:, rows], self.results[:, rows], met)


def bundles(lists: Lists, floats: Callable[[int, int], int]) -> Iterator[Bundle]:
    """All the lists that have tokens. `floats(a, n)` is the size of a queries of a list of n."""
    lengths, order = lists.lengths.sort(descending=True, stable=True)
    known: list[int] = sorted(filter(None, lists.host_lengths.tolist()), reverse=True)
    first, size = 0, tile_size(lists)
    while first < len(known):
        stop = _end_of_bundle(known, first, floats, size)
        members, own = order[first:stop], lengths[first:stop, None]
        positions = torch.arange(known[first], device=lengths.device)
        tokens = lists.starts[members, None] + positions.minimum(own - 1)
        yield Bundle(members, tokens, tokens.masked_fill(positions >= own, lists.tokens), size.rows)
        first = stop


def _end_of_bundle(
    lengths: list[int], first: int, floats: Callable[[int, int], int], size: TileSize
) -> int:
    longest, waste = lengths[first], 0
    limit = min(
        len(lengths), first + max(1, size.floats // floats(min(longest, size.rows), longest))
    )
    for place in range(first + 1, limit):
        waste += floats(longest, longest) - floats(lengths[place], lengths[place])
        if waste > size.waste:
            return place
    return limit


def padded_tokens(lists: Lists, members: Tensor | slice, length: int) -> Tensor:
    """`[members, length]`: their tokens, and then one past the last token of all."""
    positions = torch.arange(length, device=lists.lengths.device)
    tokens = lists.starts[members, None] + positions
    return tokens.masked_fill(positions >= lists.lengths[members, None], lists.tokens)


def one_tile(queries: Lists, keys: Lists) -> Tile:
    """All the lists, padded to the longest. A traced graph cannot loop over tiles, so it has this.

    What the tile indexes needs a `with_spare_row`, since there may be no token to repeat.
    """

    def padded(lists: Lists) -> Tensor:
        # From 2 up, the trace need not ask whether an axis is empty or is broadcast.
        longest = cast(int, functional.pad(lists.lengths, (0, 1), value=2).max().item())
        check_sizes(longest >= 2)
        return padded_tokens(lists, slice(None), longest)

    tokens = padded(queries)
    return Tile(tokens, tokens, tokens if keys is queries else padded(keys))


def with_spare_row(values: Tensor) -> Tensor:
    """One more token, of zeros, for padding to read."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])


@dataclass(frozen=True)
class Tiling:
    """`compute(tile, queries, *keys, *shared)` gives `[lists, a, width]`.

    It gets the tile's rows of `queries` and of each of `keys`, and the `shared` tensors whole.
    Each query is in one tile.
    """

    tiles: Callable[[], Iterable[Tile]]
    compute: Callable[..., Tensor]
    width: int
    key_dtype: torch.dtype | None = None  # keys are held in this; their gradients are not

    @in_float32
    def __call__(
        self, queries: Tensor, keys: Sequence[Tensor], shared: Sequence[Tensor] = ()
    ) -> Tensor:
        inputs = queries, *keys, *shared
        results: Tensor = _Tiled.apply(self, len(keys), *inputs)  # type: ignore[no-untyped-call]
        return results


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiling: Tiling, count: int, queries: Tensor, *others: Tensor) -> Tensor:
        keys = [each.to(tiling.key_dtype or each.dtype) for each in others[:count]]
        ctx.tiling, ctx.count, ctx.on_cpu = tiling, count, queries.is_cpu
        ctx.save_for_backward(queries, *keys, *others[count:])
        results = queries.new_empty(len(queries) + 1, tiling.width)
        for tile in tiling.tiles():
            found = tiling.compute(tile, *_gathered(tile, queries, keys), *others[count:])
            results.index_copy_(0, tile.results.flatten(), found.reshape(-1, tiling.width))
        return results[:-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, *others = saved = [each.detach() for each in ctx.saved_tensors]
        keys, shared = others[: ctx.count], others[ctx.count :]
        totals = [queries.new_zeros(each.shape) for each in saved]
        padded = functional.pad(gradient, (0, 0, 0, 1))
        for tile in ctx.tiling.tiles():
            leaves = [each.requires_grad_() for each in (*_gathered(tile, queries, keys), *shared)]
            with torch.enable_grad():
                found = ctx.tiling.compute(tile, *leaves)
            parts = torch.autograd.grad(found, leaves, rows_at(padded, tile.results))
            places = [tile.queries, *[tile.keys] * len(keys), *[None] * len(shared)]
            for total, rows, part in zip(totals, places, parts, strict=True):
                add_rows(total, rows, part, ctx.on_cpu)
        return None, None, *totals


def rows_at(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, several times faster on a CPU.

    On a GPU the gradient of `index_select` takes atomic additions, and that of indexing does not.
    """
    if not values.is_cpu:
        return values[index]
    return values.index_select(0, index.flatten()).view(*index.shape, *values.shape[1:])


def _gathered(tile: Tile, queries: Tensor, keys: Sequence[Tensor]) -> list[Tensor]:
    met = [rows_at(each, tile.keys).to(queries.dtype) for each in keys]
    return [rows_at(queries, tile.queries), *met]


def add_rows(total: Tensor, rows: Tensor | None, part: Tensor, on_cpu: bool) -> None:
    """`total[rows] += part`, for `rows` of two axes, in a fixed order."""
    if rows is None:
        total.add_(part)
    elif on_cpu:
        total.index_add_(0, rows.flatten(), part.flatten(0, 1).contiguous())
    else:  # where `index_add_` uses atomics, whose order differs from run to run
        total.index_put_((rows,), part, accumulate=True)
