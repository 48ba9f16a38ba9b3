"""Keys go to their owners, a step ahead, so that every later exchange knows its sizes."""

from dataclasses import replace

import numpy as np

from nestc_runtime.arrays import Bools, Ints, starts_of
from nestc_runtime.engine.buffers import Lease
from nestc_runtime.engine.executor import EndOfRun
from nestc_runtime.errors import BatchError
from nestc_runtime.network import Network
from nestc_runtime.plan import ROW_COPIES, Keys, Kind
from nestc_runtime.stages.faults import end_with_fault
from nestc_runtime.stages.selection import meet, places_in
from nestc_runtime.stages.values import Routed, Share, Task
from nestc_runtime.tables.copies import announcements, unions_of
from nestc_runtime.tables.keys import KeySet, collect
from nestc_runtime.tables.owned import Owned
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.requests import Requests


def route(
    task: Task,
    staged: Lease[Share],
    requests: Lease[Routed],
    network: Network,
    owned: Lease[Owned] | None = None,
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
    for early in setup.plan.of_kind(Kind.EARLY):
        chosen = _can_go_early(asked, early.keys, owned)
        own = own.sent_early(_answer(chosen, asked, own, network))
        asked = asked.sent_early(chosen)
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


def index(task: Task, requests: Lease[Routed], owned: Lease[Owned]) -> None:
    setup, routed = task.setup, requests.get()
    micro_batches = setup.plan.micro_batches
    wanted = Owned.of(routed.own, routed.asked, routed.unions, setup.placement, micro_batches)
    # Found here, a step ahead, since a sync lies between one batch's update and the next's rows.
    earlier = {
        group: places_in(setup.plan.consulted_by(*ROW_COPIES), owned, group, held.rows.keys)
        for group, held in wanted.groups.items()
        if group not in setup.resident
    }
    owned.open(lambda memory: memory.upload(replace(wanted, earlier=earlier)))


def _can_go_early(asked: Requests, keys: Keys, owned: Lease[Owned] | None) -> Bools:
    """Those of the first micro-batch's vectors whose rows all meet the condition."""
    chosen = asked.first == 0
    if owned is not None:  # which it is, if there is a condition
        for group in np.flatnonzero(np.bincount(asked.groups[chosen])):
            members = np.flatnonzero(chosen & (asked.groups == group))
            rows = asked.rows.take(members)
            places = places_in(keys.batches - {0}, owned, int(group), rows.values)
            met = meet(keys, places, len(rows.values))
            chosen[members] = np.logical_and.reduceat(met, rows.starts[:-1])
    return chosen


def _answer(flags: Bools, asked: Requests, own: Requests, network: Network) -> Bools:
    """Tells each asker the flag of each request, and returns the owners' flags for `own`."""
    order, starts = collect(own.peers, np.arange(len(own.peers)), network.size)
    counts = np.bincount(asked.peers, minlength=network.size)
    answers = np.empty(len(order), np.bool_)
    answers[order] = network.exchanged(flags.astype(np.int32), counts, np.diff(starts))
    return answers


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
