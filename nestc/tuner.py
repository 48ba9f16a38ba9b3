"""Searches the settings of a program's `schedule` for the one that the simulator finds fastest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product

from nestc.scheduler import settings_for
from nestc.scheduler.sharding import Way, choose_sharding
from nestc.simulator.memory import DoesNotFit
from nestc.simulator.prediction import Estimate, Simulator
from nestc_dsl import Program, ProgramError
from nestc_dsl.program import Schedule

Choice = Mapping[str, str]
"""Settings of a `schedule` block, as they are written."""

LOOKAHEADS = (0, 1, 2, 3)
MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
_WORTHWHILE = 0.005  # a smaller gain than this does not justify a more elaborate schedule
# Those in one move change together, because the best of each depends on the other.
_MOVES = (
    ("shard", "send"),
    ("groups",),
    ("micro_batches", "early_rows"),
    ("lookahead",),
    ("cluster",),
)


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    program: Program
    prediction: Estimate


@dataclass(frozen=True)
class Tuning:
    best: Candidate
    tried: Sequence[Candidate]  # each proved, and each fits
    before: Estimate | None  # of the program as it was, if that fits
    ways: Mapping[str, Way]  # the best candidate's, by table

    @property
    def settings(self) -> dict[str, str]:
        """The best choice, with the program's own settings that are not searched."""
        asked, plain = self.best.program.schedule, Schedule()
        names = (field.name for field in fields(Schedule) if field.compare)
        kept = {n: getattr(asked, n) for n in names if getattr(asked, n) != getattr(plain, n)}
        settings = dict(self.best.choice)
        if len(ways := set(self.ways.values())) == 1:
            settings |= ways.pop()._asdict()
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
    """Improves one move at a time until none helps. `load` gives the program with some settings.

    It never trades exactness for speed: `staleness` stays as the program has it.
    """
    program = load(fixed)
    options = _options(program, simulator)
    options |= {key: (value,) for key, value in fixed.items() if key in options}
    search = _Search(lambda choice: load({**fixed, **choice}), simulator, options)
    plainest = {key: values[0] for key, values in options.items()}
    # Pipelined from the first move, or the rest would be chosen for a plain loop.
    choice = search.improved(plainest | {"lookahead": fixed.get("lookahead", "1")})
    if search.beats(own := plainest | _own_choice(program, simulator), choice):
        choice = search.improved(own)
    if (best := search.candidate(choice)) is None:
        raise max(search.refusals, key=lambda refusal: isinstance(refusal, DoesNotFit))
    tried, as_it_was = list(filter(None, search.seen.values())), search.candidate(own)
    sharding = choose_sharding(best.program, simulator.cluster)
    ways = {name: chosen.way for name, chosen in sharding.items()}
    return Tuning(best, tried, as_it_was.prediction if as_it_was else None, ways)


def _options(program: Program, simulator: Simulator) -> dict[str, tuple[str, ...]]:
    """Each setting's values, from the plainest on."""
    workers = simulator.cluster.workers
    runs = math.ceil(program.train.batch / workers / program.sample_group)
    options: dict[str, Sequence[object]] = {
        "lookahead": LOOKAHEADS,
        "micro_batches": [count for count in MICRO_BATCHES if count <= runs],
        # What clustering gains depends on how samples share keys, which only data can tell.
        "cluster": ("none", "keys") if simulator.survey else (program.schedule.cluster or "none",),
        "early_rows": ("false", "true"),
        "groups": [count for count in _group_counts(simulator) if workers % count == 0],
        "shard": ("auto", "rows", "table", "replicated"),
        "send": ("auto", "rows", "sums"),
    }
    return {key: tuple(map(str, values)) for key, values in options.items()}


def _own_choice(program: Program, simulator: Simulator) -> dict[str, str]:
    """The program's settings, with the compiler's where it has none."""
    asked, settings = program.schedule, settings_for(program, simulator.cluster)
    own = {
        "lookahead": settings.lookahead,
        "micro_batches": settings.micro_batches,
        "cluster": asked.cluster or "none",
        "early_rows": settings.early_rows,
        "groups": settings.groups,
        "shard": asked.shard or "auto",
        "send": asked.send or "auto",
    }
    return {key: str(value).lower() for key, value in own.items()}


def _group_counts(simulator: Simulator) -> list[int]:
    """The values of `groups` to try: powers of two, and those whose groups have such a size."""
    workers = simulator.cluster.workers
    powers = [1 << power for power in range(workers.bit_length())]
    return sorted({*powers, *(workers // size for size in powers if workers % size == 0)})


class _Search:
    def __init__(
        self,
        load: Callable[[Choice], Program],
        simulator: Simulator,
        options: Mapping[str, Sequence[str]],
    ) -> None:
        self._load, self._simulator, self._options = load, simulator, options
        self.seen: dict[tuple[str, ...], Candidate | None] = {}
        self.refusals: list[Exception] = []

    def improved(self, choice: Choice) -> Choice:
        before = None
        while choice != before:
            before = choice
            for move in _MOVES:
                for values in product(*(self._options[key] for key in move)):
                    other = {**choice, **dict(zip(move, values, strict=True))}
                    if self.beats(other, choice):
                        choice = other
        return choice

    def beats(self, other: Choice, choice: Choice) -> bool:
        return self._step_ms(other) < (1 - _WORTHWHILE) * self._step_ms(choice)

    def candidate(self, choice: Choice) -> Candidate | None:
        """Simulates a choice. Returns None if the program refuses it, or does not fit with it."""
        key = tuple(choice.values())
        if key not in self.seen:
            try:
                program = self._load(choice)
                self.seen[key] = Candidate(choice, program, self._simulator.predict(program))
            except (ProgramError, DoesNotFit) as refusal:
                self.seen[key] = None
                self.refusals.append(refusal)
        return self.seen[key]

    def _step_ms(self, choice: Choice) -> float:
        candidate = self.candidate(choice)
        return candidate.prediction.step_ms if candidate else math.inf
