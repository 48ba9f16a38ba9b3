"""Software pipelining of one training step. Its plans are not trusted: the prover checks them."""

from nestc.scheduler.graph import dependency_graph
from nestc.scheduler.pipelining import plan_of, schedule
from nestc.scheduler.settings import Settings
from nestc.scheduler.stages import unordered_plan

__all__ = ["Settings", "dependency_graph", "plan_of", "schedule", "unordered_plan"]
