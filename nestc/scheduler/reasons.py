"""The sharding planner's choices, with their reasons, as `nestc compile` shows them."""

from collections import defaultdict
from collections.abc import Mapping

from nestc.scheduler.sharding import Choice

MAX_LINES = 12


def sharding_fields(choices: Mapping[str, Choice]) -> dict[str, dict[str, str]]:
    return {name: c.way._asdict() | {"reason": reason(c)} for name, c in choices.items()}


def sharding_lines(choices: Mapping[str, Choice]) -> list[str]:
    """One line for all the tables of which the same is said."""
    alike = defaultdict(list)
    for name, choice in choices.items():
        alike[f"{choice.way} ({reason(choice)})"].append(name)
    lines = [f"{_some(names)}: {said}" for said, names in alike.items()]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = ["and more, which --json lists"]
    return lines


def reason(choice: Choice) -> str:
    parts = [f"about {_time(choice.seconds[choice.way])} a step"]
    if others := [way for way in choice.seconds if way != choice.way]:
        rival = min(others, key=choice.seconds.__getitem__)
        parts[0] += f", against {_time(choice.seconds[rival])} with {rival}"
    return "; ".join(filter(None, [*parts, choice.remark]))


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def _time(seconds: float) -> str:
    return (
        f"{seconds * 1e3:,.1f} ms" if seconds >= 1e-3 else f"{float(f'{seconds * 1e6:.2g}'):g} µs"
    )
