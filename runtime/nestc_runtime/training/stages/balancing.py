"""Assigns a global batch's samples to the ranks by cost, and sends their predictions back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.jagged import Jagged
from nestc_runtime.dense.graph import Output
from nestc_runtime.distributed.network import Network
from nestc_runtime.plan import Kind
from nestc_runtime.routing.balancing import assign_by_cost, costs_of
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.feed import Item
from nestc_runtime.training.stages.intake import local_batch
from nestc_runtime.training.stages.predictions import in_order
from nestc_runtime.training.stages.values import LocalBatch, PartResult, Rebalance, Task, stage_of


@stage_of(Kind.BALANCE)
def balance(task: Task, raw: Lease[Item], dealt: Lease[LocalBatch], network: Network) -> None:
    """Every rank works out the same moves. A bad batch stays behind, for `route` to report."""
    setup, given = task.setup, local_batch(raw.get(), task.setup)
    costs = network.all_gather(torch.from_numpy(costs_of(given.columns, setup.needs.costs)))
    firsts = starts_of(np.array([len(share) for share in costs]))
    ranks = assign_by_cost(torch.cat(list(costs)).numpy(), setup.sample_group, network.size)
    first, stop = firsts[network.rank : network.rank + 2]
    held = np.flatnonzero(ranks == network.rank)
    moves = Rebalance(
        order=np.argsort(ranks[first:stop], kind="stable"),
        sent=np.bincount(ranks[first:stop], minlength=network.size),
        received=np.diff(np.searchsorted(held, firsts)),
        places=held - first,
    )
    dealt.put(replace(given, columns=_moved(given.columns, moves, network), rebalance=moves))


def sent_back(
    task: Task, results: Sequence[PartResult], moves: Rebalance, network: Network
) -> PartResult:
    """A collective: brings back the outputs of the samples that this rank gave."""
    outputs: dict[str, Output] = {}
    for output in task.setup.spec.outputs:
        held = in_order(results, output)
        if isinstance(held, torch.Tensor):
            back = network.exchanged(held.float().numpy(), moves.received, moves.sent)
            outputs[output.name] = torch.from_numpy(back)
        else:
            values, lengths = held[0].float().numpy(), held[1].numpy()
            lengths_back = network.exchanged(lengths, moves.received, moves.sent)
            tokens = _totals(lengths, moves.received), _totals(lengths_back, moves.sent)
            back = network.exchanged(values, *tokens)
            outputs[output.name] = torch.from_numpy(back), torch.from_numpy(lengths_back)
    return PartResult(torch.from_numpy(moves.order), outputs)


def _moved(own: Columns, moves: Rebalance, network: Network) -> Columns:
    """Two exchanges, however many inputs: each sample's floats and lengths, and then its ids."""
    lists = list(own.lists.values())
    heads = np.column_stack(
        [
            np.empty((own.samples, 0), np.int32),
            *(column.lengths.int().numpy() for column in lists),
            *(column.view(np.int32) for column in own.floats.values()),
        ]
    )
    heads = network.exchanged(heads[moves.order], moves.sent, moves.received)
    samples, ends = len(heads), np.cumsum([len(lists), *(x.shape[1] for x in own.floats.values())])
    lengths, *floats = np.split(heads, ends[:-1], axis=1)

    by_sample = (moves.order[:, None] + own.samples * np.arange(len(lists))).ravel()
    leaving = Jagged.cat(lists).take(torch.from_numpy(by_sample), own.backend)
    arriving = lengths.astype(np.int64).ravel()
    sent = _totals(leaving.lengths.numpy(), len(lists) * moves.sent)
    received = _totals(arriving, len(lists) * moves.received)
    ids = network.exchanged(leaving.values.numpy(), sent, received)
    arrived = Jagged.from_lengths(torch.from_numpy(ids), torch.from_numpy(arriving))
    firsts = len(lists) * torch.arange(samples)
    return Columns(
        samples,
        {name: x.copy().view(np.float32) for name, x in zip(own.floats, floats, strict=True)},
        {name: arrived.take(firsts + n, own.backend) for n, name in enumerate(own.lists)},
        backend=own.backend,
    )


def _totals(lengths: Ints, counts: Ints) -> Ints:
    """The sum of the first `counts[0]` lengths, that of the next `counts[1]`, and so on."""
    return np.diff(starts_of(lengths)[starts_of(counts)])
