"""Collectives by which ranks check that they agree, and fail together when one of them does."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import NestError, RankError, StateError


def require_same(network: Network, facts: Mapping[str, object]) -> None:
    """Refuses, on every rank, ranks that differ in any of these. Each must fit in JSON."""
    first, *others = map(json.loads, network.all_gather_text(json.dumps(facts)))
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise RankError(
                    f"every rank must have the same {name}, "
                    f"but rank 0 has {value} and rank {rank} has {theirs.get(name)}"
                )


def together(network: Network, failing: str, work: Callable[[], object]) -> list[Any]:
    """What `work` gave on each rank, through JSON. If it failed on any, all raise one error."""
    own = None
    try:
        outcome = json.dumps({"result": work()})
    except Exception as error:
        own, outcome = error, json.dumps({"error": _cause(error)})
    outcomes = [json.loads(text) for text in network.all_gather_text(outcome)]
    failures = {rank: each["error"] for rank, each in enumerate(outcomes) if "error" in each}
    if failures:
        rank = min(failures)
        everywhere = list(failures.values()) == [failures[rank]] * network.size
        where = "" if everywhere else f" on rank {rank}"
        start = f"{failing}{where}".strip()
        raise StateError(f"{start}: {failures[rank]}" if start else failures[rank]) from own
    return [each["result"] for each in outcomes]


def run_on_rank0(network: Network, failing: str, work: Callable[[], object]) -> Any:
    """The same for work that rank 0 does alone."""
    return together(network, failing, work if network.rank == 0 else lambda: None)[0]


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, NestError) else f"{type(error).__name__}: {error}"
