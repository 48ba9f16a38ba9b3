"""Software pipelining of one training step. Its plans are not trusted: the prover checks them."""

from nestc.scheduler.graph import dependency_graph
from nestc.scheduler.pipelining import schedule
from nestc.scheduler.settings import Settings, settings_for

__all__ = ["Settings", "dependency_graph", "schedule", "settings_for"]
