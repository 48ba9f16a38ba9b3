"""`nestc tune`: the compiler's own search, opened to the settings that a program has written."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields

from nestc.compiler import proof_of
from nestc.scheduler import Settings
from nestc.scheduler.sharding import Way
from nestc.search import Search, Space, settings_for
from nestc.simulator.estimate import Estimate
from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Simulator
from nestc_dsl import Program
from nestc_dsl.program import Schedule

Choice = Mapping[str, str]
"""Settings of a `schedule` block, as they are written."""

_SEARCHED = "lookahead", "micro_batches", "early_rows", "shard", "send"


@dataclass(frozen=True)
class Tried:
    choice: Choice
    ways: Mapping[str, Way]  # by table
    prediction: Estimate


@dataclass(frozen=True)
class Tuning:
    best: Tried
    tried: Sequence[Tried]  # each proved, and each fits
    before: Estimate | None  # of the program as it was, if that fits
    asked: Schedule  # by the program as it was

    @property
    def ways(self) -> Mapping[str, Way]:
        return self.best.ways

    @property
    def settings(self) -> dict[str, str]:
        """The best choice, with the program's own settings that are not searched."""
        asked, plain = self.asked, Schedule()
        names = (field.name for field in fields(Schedule) if field.compare)
        kept = {n: getattr(asked, n) for n in names if getattr(asked, n) != getattr(plain, n)}
        settings = dict(self.best.choice)
        settings |= {key: str(value).lower() for key, value in kept.items() if key not in settings}
        return {key: value for key, value in settings.items() if value != "auto"}

    @property
    def block(self) -> str:
        """The `schedule` block to paste. Sharding that differs by table is given in comments."""
        width = max(map(len, self.settings))
        lines = [f"  {key:{width}} = {value}" for key, value in self.settings.items()]
        if not {"shard", "send"} <= self.settings.keys() and self.ways:
            lines.append("  # The compiler chose these for this cluster. Set them on the tables:")
            for way in dict.fromkeys(self.ways.values()):
                names = (name for name, its in self.ways.items() if its == way)
                lines.append(f"  # {way} for {', '.join(names)}")
        return "\n".join(["schedule {", *lines, "}"])


def tune(load: Callable[[Choice], Program], simulator: Simulator, fixed: Choice) -> Tuning:
    """`load` gives the program with some settings changed. Those in `fixed` are not searched.

    It never trades exactness for speed: `staleness` stays as the program has it.
    """
    program = load(fixed)
    searched = [*_SEARCHED, *["cluster"] * (simulator.survey is not None)]
    opened = load({**dict.fromkeys(searched, "auto"), **fixed})
    space = Space(opened, simulator, groups=() if "groups" in fixed else _group_counts(simulator))
    search = Search(space)
    assert search.estimate.memory is not None
    search.estimate.memory.check(simulator.cluster)
    tried = {
        each: _tried(space.settings(each), space.shardings[each.sharding], estimate)
        for each, estimate in search.simulated.items()
    }
    for plan in {id(x.timeline.plan): x.timeline.plan for x in search.simulated.values()}.values():
        proof_of(plan, program)
    best, others, before = tried[search.best], list(tried.values()), None
    with suppress(DoesNotFit):
        before, settings = simulator.predict(program), settings_for(program, simulator.cluster)
        own = _tried(settings, {name: x.way for name, x in settings.sharding.items()}, before)
        if all((own.choice, own.ways) != (other.choice, other.ways) for other in others):
            others.append(own)
        best = own if before.step_ms < best.prediction.step_ms else best
    return Tuning(best, others, before, program.schedule)


def _tried(settings: Settings, ways: Mapping[str, Way], prediction: Estimate) -> Tried:
    """`shard` and `send` are `auto` unless all tables have the same."""
    alike = set(ways.values())
    choice = {
        "lookahead": settings.lookahead,
        "micro_batches": settings.micro_batches,
        "cluster": "keys" if settings.cluster else "none",
        "early_rows": settings.early_rows,
        "groups": settings.groups,
        **(alike.pop()._asdict() if len(alike) == 1 else dict.fromkeys(Way._fields, "auto")),
    }
    return Tried({key: str(value).lower() for key, value in choice.items()}, ways, prediction)


def _group_counts(simulator: Simulator) -> list[int]:
    """The values of `groups` to try: powers of two, and those whose groups have such a size."""
    workers = simulator.cluster.workers
    powers = [1 << power for power in range(workers.bit_length())]
    dividing = [size for size in powers if workers % size == 0]
    return sorted({*dividing, *(workers // size for size in dividing)})
