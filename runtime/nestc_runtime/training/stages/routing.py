"""Keys go to their owners, a step ahead, so that every later exchange knows its sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.checking import check_id_ranges
from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import BatchError
from nestc_runtime.plan import Kind
from nestc_runtime.routing.owned import Owned
from nestc_runtime.routing.replicas import with_unions
from nestc_runtime.routing.requests import ColumnExchange, Counts, exchange_requests
from nestc_runtime.routing.triage import Moved, triage_requests
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.engine.executor import EndOfRun
from nestc_runtime.training.stages.faults import agreed_error
from nestc_runtime.training.stages.selection import Neighbours, with_selections
from nestc_runtime.training.stages.values import Prefetched, Routed, Task, stage_of

Headers = Callable[[], Tensor]
"""Waits for what this rank has told each rank of a batch, and for what each has told it."""
Triaged = tuple[dict[int, Moved], dict[int, Moved]]


@stage_of(Kind.COUNT)
def count(task: Task, staged: Lease[Prefetched], counts: Lease[Headers], network: Network) -> None:
    """Tell the owners how many keys will come, without waiting for their answers."""
    counts.put(_exchange_headers(task, staged.get(), network))


@stage_of(Kind.ROUTE)
def route(
    task: Task,
    staged: Lease[Prefetched],
    requests: Lease[Routed],
    network: Network,
    counts: Lease[Headers] | None = None,
) -> None:
    """Send keys to their owners, and detect the end of the data."""
    setup, batch = task.setup, staged.get()
    wanted, backend = batch.staged.wanted, setup.device.indexing
    headers = counts.get() if counts else _exchange_headers(task, batch, network)
    edges = [*accumulate((each.counts.shape[1] for each in wanted.values()), initial=0), None]
    (*told, _), (*heard, facts) = (
        [x[:, first:stop] for first, stop in pairwise(edges)] for x in headers().numpy()
    )
    id_check, has_batch, failed, samples, *loss_items = facts.T
    if failed.any() or (id_check < 0).any():
        raise EndOfRun(agreed_error(task.name, _own_failure(task, batch), network))
    if not has_batch.any():
        raise EndOfRun
    firsts = starts_of(samples)
    _refuse_split_groups(task, firsts)
    sent, received = (
        {group: Counts.of(x, wanted[group]) for group, x in zip(wanted, columns, strict=True)}
        for columns in (told, heard)
    )
    own, asked = exchange_requests(wanted, sent, received, _exchange(task, network), backend)
    if setup.training:
        asked = with_unions(asked, setup.placement, _exchange(task, network), backend)
    first, totals = int(firsts[network.rank]), [int(items.sum()) for items in loss_items]
    requests.put(Routed(batch, sent, own, asked, first, int(firsts[-1]), totals))


@stage_of(Kind.TRIAGE)
def triage(
    task: Task,
    requests: Lease[Routed],
    triaged: Lease[Triaged],
    network: Network,
    owned: Lease[Owned] | None = None,
) -> None:
    routed, plan, exchange = requests.get(), task.setup.plan, _exchange(task, network)
    early, late = ([x.keys for x in plan.of_kind(kind)] for kind in (Kind.EARLY, Kind.LATE))
    meets = Neighbours(owned, requests).meets
    triaged.put(
        triage_requests(routed.own, routed.asked, (early, late), meets, exchange, task.setup.device)
    )


@stage_of(Kind.INDEX)
def index(
    task: Task, requests: Lease[Routed], owned: Lease[Owned], triaged: Lease[Triaged] | None = None
) -> None:
    """Keys are selected here, a step ahead: updates and syncs lie between two batches' windows."""
    setup, routed = task.setup, requests.get()
    own, asked = routed.own, routed.asked
    if triaged:
        mine, theirs = triaged.get()
        own = {group: moved.counted() for group, moved in mine.items()}
        asked = {g: replace(asked[g], requests=moved.counted()) for g, moved in theirs.items()}
    staged, backend = routed.prefetched.staged, setup.device.indexing
    found = Owned.of(staged, routed.sent, own, asked, setup.placement, backend, setup.training)
    select = partial(with_selections, task.setup, Neighbours(owned, requests))
    owned.put(replace(found, groups={g: select(g, held) for g, held in found.groups.items()}))


def _exchange_headers(task: Task, batch: Prefetched, network: Network) -> Headers:
    """Counts go only to the ranks of this rank's copy, but every rank needs the facts."""
    local, device, copy = batch.local, task.setup.device, task.setup.placement.copy_ranks
    facts = [local.has_batch, local.failure is not None, local.given, *batch.loss_items]
    (uploaded,) = device.indexing.upload([torch.tensor(facts)])
    for loss, kept in batch.kept.items():
        uploaded[loss - len(batch.loss_items)].copy_(kept)
    shared = batch.staged.id_check, uploaded
    counts = [each.counts for each in batch.staged.wanted.values()]
    told = torch.cat([*counts, *(x.expand(network.size, -1) for x in shared)], dim=1)
    both = told.expand(2, -1, -1).to(torch.int32, memory_format=torch.contiguous_format)
    ones = [0] * copy.start + [1] * len(copy) + [0] * (network.size - copy.stop)
    sent, received = both[:, copy.start : copy.stop]
    network.exchange(sent, ones, received, ones, copy)
    if len(copy) < network.size:
        common = slice(-sum(x.shape[-1] for x in shared), None)
        both[1, :, common] = network.all_gather_stacked(both[0, 0, common])
    return device.download(both)


def _exchange(task: Task, network: Network) -> ColumnExchange:
    placement = task.setup.placement
    dtype = torch.int32 if placement.has_short_rows else torch.int64
    return ColumnExchange(network, dtype, placement.copy_ranks)


def _own_failure(task: Task, batch: Prefetched) -> BaseException | None:
    try:
        check_id_ranges(batch.local.columns, task.setup.spec, task.setup.needs)
    except BatchError as error:
        return error
    return batch.local.failure


def _refuse_split_groups(task: Task, firsts: Ints) -> None:
    if (size := task.setup.sample_group) == 1:
        return
    for rank in np.flatnonzero((firsts[:-1] % size != 0) & (np.diff(firsts) > 0)):
        raise EndOfRun(
            BatchError(
                f"{task.name}: rank {rank}'s share begins at sample {firsts[rank]}, which splits a "
                f"`group` of {size}; give every rank but the last a multiple of {size} samples"
            )
        )
