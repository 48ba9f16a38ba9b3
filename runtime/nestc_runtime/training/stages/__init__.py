"""What each kind of operation computes.

A stage is a function of a `Task` and of the buffers that `plan.effects` declares for it, passed by
name. It has no other way to reach anything that changes.
"""

from collections.abc import Callable, Mapping

from nestc_runtime.plan import Kind
from nestc_runtime.training.stages import (
    balancing,
    cache,
    dense,
    exchange,
    intake,
    merging,
    routing,
    triage,
)
from nestc_runtime.training.stages.values import Totals

STAGES: Mapping[Kind, Callable[..., Totals | None]] = {
    Kind.READ: intake.read,
    Kind.BALANCE: balancing.balance,
    Kind.PREFETCH: intake.prefetch,
    Kind.H2D: intake.h2d,
    Kind.ROUTE: routing.route,
    Kind.TRIAGE: triage.triage,
    Kind.INDEX: routing.index,
    Kind.RETRIEVE: cache.retrieve,
    Kind.SYNC: cache.sync,
    Kind.EARLY: exchange.send_rows,
    Kind.ROWS: exchange.send_rows,
    Kind.DENSE: dense.compute,
    Kind.GRADIENTS: exchange.send_gradients,
    Kind.LATE: exchange.send_gradients,
    Kind.MERGE: merging.merge,
    Kind.NORM: cache.norm,
    Kind.ALLREDUCE: exchange.allreduce,
    Kind.UPDATE: cache.update,
    Kind.STEP: dense.step,
    Kind.WRITEBACK: cache.writeback,
    Kind.YIELD: dense.result,
}

TRAINING_ONLY = frozenset(
    {Kind.GRADIENTS, Kind.LATE, Kind.MERGE, Kind.NORM, Kind.UPDATE, Kind.STEP, Kind.WRITEBACK}
)
"""Evaluation and prediction run the same plan with this work skipped, so no row ever changes."""
