"""What each kind of operation computes.

A stage is a function of a `Task` and of the buffers that `plan.accesses` declares for it, passed by
name. It has no other way to reach anything that changes.
"""

from nestc_runtime.training.stages import balancing, cache, dense, exchange, intake, routing
from nestc_runtime.training.stages.values import STAGES

__all__ = ["STAGES", "balancing", "cache", "dense", "exchange", "intake", "routing"]
