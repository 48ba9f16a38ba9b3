"""Chooses the settings that a program leaves open, by simulating schedules. It times nothing."""

from nestc.cluster import DEFAULT_CLUSTER, Cluster
from nestc.scheduler import Settings
from nestc.search.descent import Search
from nestc.search.space import Space
from nestc.simulator.estimate import CostModel
from nestc_dsl.program import Program

__all__ = ["Search", "Space", "settings_for"]


def settings_for(program: Program, cluster: Cluster = DEFAULT_CLUSTER) -> Settings:
    """The program's own settings, and the simulator's choice for each that is `auto`."""
    return Search(Space(program, CostModel(cluster))).settings
