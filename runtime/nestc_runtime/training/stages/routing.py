"""Keys go to their owners, a step ahead, so that every later exchange knows its sizes."""

from dataclasses import replace

import numpy as np

from nestc_runtime.core.arrays import Ints, starts_of
from nestc_runtime.core.keys import KeySet
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import BatchError
from nestc_runtime.plan import ROW_COPIES, Kind
from nestc_runtime.routing.owned import Owned, OwnedGroup
from nestc_runtime.routing.replicas import announcements, unions_of
from nestc_runtime.routing.requests import Requests
from nestc_runtime.tables.placement import Placement
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.engine.executor import EndOfRun
from nestc_runtime.training.stages.faults import end_with_fault
from nestc_runtime.training.stages.selection import Neighbours, meet
from nestc_runtime.training.stages.values import Routed, StagedBatch, Task


def route(
    task: Task, staged: Lease[StagedBatch], requests: Lease[Routed], network: Network
) -> None:
    """Here too the ranks agree on whether there is such a batch."""
    setup, share = task.setup, staged.get()
    own = share.staged.requests
    words, counts = own.packed(setup.placement)
    facts = [share.has_batch, share.failure is not None, share.samples, *share.loss_items]
    header = np.column_stack([counts, np.tile(facts, (network.size, 1))])
    incoming, has_batch, failed, samples, *loss_items = _one_each(header, network).T
    if failed.any():
        end_with_fault(task, share.failure, network)
    if not has_batch.any():
        raise EndOfRun
    firsts = starts_of(samples)
    _refuse_split_runs(task, firsts)
    asked = Requests.unpacked(network.exchanged(words, counts, incoming), incoming)
    requests.put(
        Routed(
            own,
            asked,
            _unions(asked, setup.placement, network) if setup.training else {},
            share.has_batch,
            first_place=int(firsts[network.rank]),
            samples=int(firsts[-1]),
            loss_items=[int(items.sum()) for items in loss_items],
            deal=share.deal,
        )
    )


def index(
    task: Task, requests: Lease[Routed], owned: Lease[Owned], triaged: Lease[Routed] | None = None
) -> None:
    """Keys are selected here, a step ahead: updates and syncs lie between two batches' windows."""
    setup, routed = task.setup, (triaged or requests).get()
    plan, neighbours = setup.plan, Neighbours(owned, requests)
    conditions = [u.condition for u in plan.of_kind(Kind.UPDATE) if u.condition.batches]

    def with_selections(group: int, held: OwnedGroup) -> OwnedGroup:
        copied = () if group in setup.resident else plan.consulted_by(*ROW_COPIES)
        places = neighbours.places({*copied, *plan.consulted_by(Kind.UPDATE)}, group, held.rows)
        met = {keys: meet(keys, places, len(held.rows.keys)) for keys in conditions}
        shares = {keys: held.gradients.of(np.flatnonzero(met[keys])) for keys in conditions}
        return replace(held, elsewhere=places, shares=shares)

    wanted = Owned.of(routed.own, routed.asked, routed.unions, setup.placement, plan.micro_batches)
    groups = {group: with_selections(group, held) for group, held in wanted.groups.items()}
    owned.open(lambda memory: memory.upload(replace(wanted, groups=groups)))


def _unions(asked: Requests, placement: Placement, network: Network) -> dict[int, KeySet]:
    if not placement.copied:
        return {}
    words, counts = announcements(asked, placement).packed(placement)
    incoming = _one_each(counts, network)
    heard = Requests.unpacked(network.exchanged(words, counts, incoming), incoming)
    return unions_of(heard, placement)


def _one_each(lines: Ints, network: Network) -> Ints:
    ones = np.ones(network.size, np.int64)
    return network.exchanged(lines, ones, ones)


def _refuse_split_runs(task: Task, firsts: Ints) -> None:
    run = task.setup.run
    for rank in np.flatnonzero((firsts[:-1] % run != 0) & (np.diff(firsts) > 0)):
        raise EndOfRun(
            BatchError(
                f"{task.name}: rank {rank}'s share begins at sample {firsts[rank]}, which splits a "
                f"`group` of {run}; give every rank but the last a multiple of {run} samples"
            )
        )
