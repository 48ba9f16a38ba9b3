"""Attention for candidates. Each is the one token after its history, and sees no other."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nestc_runtime.dense.compiling import is_exporting, uncompiled
from nestc_runtime.dense.lists import Lists
from nestc_runtime.sequences.attention import HIDDEN, Attention, gap_biases, silu
from nestc_runtime.sequences.tiles import (
    Tile,
    Tiling,
    one_tile,
    padded_tokens,
    rows_at,
    tile_size,
    with_spare_row,
)


@uncompiled
def attend_candidates(
    attention: Attention,
    qkv: Sequence[Tensor],
    candidates: Lists,
    now: Tensor | None,
    keys_values: Sequence[Tensor],
    history: Lists,
    times: Tensor | None,
) -> Tensor:
    """What `attend` would give each candidate at the end of its history, at the time `now`.

    `qkv` are the candidates' and `keys_values` the histories', all `[tokens, heads, dim]`.
    """
    _, heads, dim = qkv[0].shape
    # Short histories are padded with one more token, of zeros, which no candidate sees.
    padded = [with_spare_row(each) for each in keys_values]
    then = None if times is None else with_spare_row(times)
    moments = None if now is None else with_spare_row(now[candidates.owners])

    def compute(tile: Tile, own: Tensor, keys: Tensor, values: Tensor, *shared: Tensor) -> Tensor:
        of_tile, biases = attention.with_biases(shared), []
        hidden = (tile.keys == history.tokens).unsqueeze(1)
        if of_tile.by_distance is not None:
            distances = (~hidden).flip(2).cumsum(2).flip(2)
            biases.append(rows_at(of_tile.by_distance, distances))
        if of_tile.by_gap is not None and then is not None and moments is not None:
            moment = rows_at(moments, tile.queries[:, :1])
            biases.append(gap_biases(of_tile.by_gap, moment, rows_at(then, tile.keys)))
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        return attend_alone(of_tile, own.unbind(2), keys, values, biases, hidden)

    queries = torch.stack(list(qkv), 1)
    if is_exporting():
        tile = one_tile(candidates, history)
        own = rows_at(with_spare_row(queries), tile.queries)
        found = compute(tile, own, *(rows_at(x, tile.keys) for x in padded), *attention.biases)
        # The `positions` of `candidates` are those after the history, not those in their own list.
        places = Lists(candidates.lengths, tokens=candidates.tokens).positions
        return found[candidates.owners, places]
    tiles = list(_tiles(candidates, history, heads))
    tiling = Tiling(lambda: tiles, compute, attention.channels * heads * dim)
    return tiling(queries, padded, attention.biases)


def attend_alone(
    attention: Attention,
    qkv: Sequence[Tensor],
    keys: Tensor,
    values: Tensor,
    biases: Sequence[Tensor],
    hidden: Tensor | None = None,
) -> Tensor:
    """`[lists, a, width]`. A candidate meets the keys, and itself at a distance and gap of 0.

    `qkv` are `[lists, a, heads, dim]`, and `keys` and `values` are `[lists, heads, b, dim]`.
    `biases` has each of the attention's biases for each key, as `[lists, 1, b]`. `hidden`, of the
    same shape, marks the padding, whose values must be zero.
    """
    q, k, v = (each.transpose(1, 2) for each in qkv)
    if attention.kind == "softmax":
        q = q * q.shape[3] ** -0.5
    scores, own = q @ keys.mT, (q * k).sum(3, keepdim=True)
    pairs = [(row.unsqueeze(1), x[0]) for row, x in zip(biases, attention.biases, strict=True)]
    if attention.kind != "fuxi":
        for row, at_zero in pairs:
            scores += row
            own += at_zero
    if attention.kind == "softmax":
        if hidden is not None:
            scores = scores.masked_fill(hidden.unsqueeze(1), HIDDEN)
        weights = torch.cat([scores, own], 3).softmax(3)
        mixed = torch.addcmul(weights[..., :-1] @ values, weights[..., -1:], v)
    else:
        mixed = torch.addcmul(silu(scores) @ values, silu(own), v) / attention.longest
    if attention.kind == "fuxi":
        mixed = torch.cat([mixed, *(row @ values + at_zero * v for row, at_zero in pairs)], 1)
    return mixed.transpose(1, 2).flatten(2)


def _tiles(candidates: Lists, history: Lists, heads: int) -> Iterator[Tile]:
    """Samples whose histories are of nearly one length go together. None waits for a device."""
    order = history.lengths.argsort(descending=True, stable=True)
    known, host_order = history.host_lengths.sort(descending=True, stable=True)
    lengths, counts = known.tolist(), candidates.host_lengths[host_order].tolist()
    size = tile_size(history)
    rows, first = max(1, min(max(counts), size.rows)), 0
    while first < len(lengths):
        longest = max(lengths[first], 1)
        stop = first + max(1, size.floats // (heads * rows * longest))
        members, most = order[first:stop], max(counts[first:stop])
        keys = padded_tokens(history, members, longest)
        tokens = padded_tokens(candidates, members, most)
        for results in tokens.split(size.rows, 1) if most else ():
            yield Tile(results.clamp(max=candidates.tokens - 1), results, keys)
        first = stop
