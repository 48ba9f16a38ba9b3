"""Owners tell the ranks that ask which rows will come early, and which gradients may go late."""

from dataclasses import replace

import numpy as np

from nestc_runtime.core.arrays import Bools, Ints
from nestc_runtime.core.keys import counting_sort, deduplicate
from nestc_runtime.distributed.network import Network
from nestc_runtime.plan import Keys, Kind
from nestc_runtime.routing.owned import Owned
from nestc_runtime.routing.requests import EARLY, Requests
from nestc_runtime.training.engine.buffers import Lease
from nestc_runtime.training.stages.selection import Neighbours
from nestc_runtime.training.stages.values import Routed, Task

_GOES_EARLY, _GOES_LATE = 1, 2


def triage(
    task: Task,
    requests: Lease[Routed],
    triaged: Lease[Routed],
    network: Network,
    owned: Lease[Owned] | None = None,
) -> None:
    """Only the first micro-batch's rows and the last one's gradients would be exposed."""
    plan, routed = task.setup.plan, requests.get()
    asked, neighbours = routed.asked, Neighbours(owned, requests)
    moves = np.zeros_like(asked.peers)
    for early in plan.of_kind(Kind.EARLY):
        moves += _GOES_EARLY * _meeting(early.keys, asked, asked.first == 0, neighbours)
    for late in plan.of_kind(Kind.LATE):
        exposed = asked.last == plan.micro_batches - 1
        moves += _GOES_LATE * _meeting(late.keys, asked, exposed, neighbours)

    def moved(requests: Requests, moves: Ints) -> Requests:
        first = np.where(moves & _GOES_EARLY, EARLY, requests.first)
        last = np.where(moves & _GOES_LATE, plan.late_part, requests.last)
        return replace(requests, first=first, last=last)

    order, starts = counting_sort(routed.own.peers, np.arange(len(routed.own.peers)), network.size)
    answers, counts = np.empty_like(order), np.bincount(asked.peers, minlength=network.size)
    answers[order] = network.exchanged(moves.astype(np.int32), counts, np.diff(starts))
    triaged.put(replace(routed, own=moved(routed.own, answers), asked=moved(asked, moves)))


def _meeting(keys: Keys, asked: Requests, among: Bools, neighbours: Neighbours) -> Bools:
    """Those of some vectors whose rows all meet the condition."""
    chosen = np.zeros_like(among)
    for group in np.flatnonzero(np.bincount(asked.groups[among])):
        members = np.flatnonzero(among & (asked.groups == group))
        lists = asked.rows.take(members)
        rows, places = deduplicate(lists.values)
        met = neighbours.meet(keys, int(group), rows)[places]
        chosen[members] = np.logical_and.reduceat(met, lists.starts[:-1])
    return chosen
