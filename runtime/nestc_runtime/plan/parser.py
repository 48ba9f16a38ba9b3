"""`.plan` text to a plan. This checks form only; whether the plan is right is for the prover."""

import difflib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from nestc_runtime.errors import PlanError, reporting_os_errors
from nestc_runtime.plan.kinds import Buffer, Kind, Work
from nestc_runtime.plan.model import HOST, Keys, Operation, Plan, Tables, Wait
from nestc_runtime.plan.printer import FORMAT, lines_of

MAX_CHARACTERS = 1_000_000
MAX_OPERATIONS = 1_000
MAX_WAITS = 5_000
MAX_STREAMS = 32
MAX_PRIMES = 64
MAX_MICRO_BATCHES = 256
MAX_REACH = 64  # how far from t a batch may be; also the most slots and staleness

_TOKEN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+|\S")
_KINDS = tuple(kind.value for kind in Kind)
_RINGS = tuple(buffer.value for buffer in Buffer if buffer.is_ring)
_NUMBER_SETTINGS = {
    "format": range(1, FORMAT + 1),
    "micro_batches": range(1, MAX_MICRO_BATCHES + 1),
    "staleness": range(MAX_REACH + 1),
}


class PlanSyntaxError(PlanError):
    """The message has the file, line and column, and shows the line."""


@dataclass
class _Line:
    """A cursor over one line's tokens."""

    file: str
    number: int
    text: str
    taken: int = 0

    def __post_init__(self) -> None:
        self.tokens = list(_TOKEN.finditer(self.text.partition("#")[0]))

    def error(self, cause: str, token: int | None = None, help: str = "") -> PlanSyntaxError:
        at = self.taken if token is None else token
        column = self.tokens[at].start() if at < len(self.tokens) else self.tokens[-1].end()
        start = max(0, column - 100)
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : column + 100])
        message = (
            f"{cause}\n --> {self.file}:{self.number}:{column + 1}\n"
            f"  | {shown.rstrip()}\n  | {' ' * (column - start)}^"
        )
        return PlanSyntaxError(f"{message}\nhelp: {help}" if help else message)

    def peek(self) -> str:
        return self.tokens[self.taken][0] if self.taken < len(self.tokens) else ""

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.taken += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected `{token}`" if token else "expected the end of the line")

    def word(self, what: str, among: Iterable[str] | None = None) -> str:
        word = self.peek()
        if among is not None and word not in among:
            nearest = difflib.get_close_matches(word[:100], among, n=1)
            hint = f"did you mean `{nearest[0]}`?" if nearest else f"one of {', '.join(among)}"
            raise self.error(f"expected {what}", help=hint)
        if not (word.isascii() and word.isidentifier()):
            raise self.error(f"expected {what}")
        self.taken += 1
        return word

    def integer(self, what: str, allowed: range) -> int:
        digits = self.peek()
        if not re.fullmatch("[0-9]{1,9}", digits) or int(digits) not in allowed:
            bounds = f"from {allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
            raise self.error(f"{what} must be {bounds}")
        self.taken += 1
        return int(digits)

    def batch(self) -> int:
        self.expect("t")
        for symbol, sign in (("+", 1), ("-", -1)):
            if self.accept(symbol):
                return sign * self.integer("a batch's distance from t", range(MAX_REACH + 1))
        return 0


@dataclass
class _Reader:
    """Collects a plan's statements, which may come in any order."""

    name: str = "plan"
    cluster: bool = False
    tables: Tables = Tables.CACHED
    numbers: dict[str, int] = field(default_factory=lambda: {"micro_batches": 1, "staleness": 0})
    slots: dict[Buffer, int] = field(default_factory=dict)
    operations: dict[str, Operation] = field(default_factory=dict)
    waits: list[Wait] = field(default_factory=list)
    first_lines: dict[str, int] = field(default_factory=dict)

    def read(self, lines: list[_Line]) -> Plan:
        settings = ("plan", "cluster", "tables", "slots", *_NUMBER_SETTINGS)
        for line in lines:
            line.word("a setting, an operation or `wait`", (*settings, *_KINDS, "wait"))
            line.taken = 0
        passes = ((settings, self._setting), (_KINDS, self._operation), (("wait",), self._wait))
        for words, statement in passes:
            for line in lines:
                if line.tokens[0][0] in words:
                    statement(line)
                    line.expect("")
        order = {operation: place for place, operation in enumerate(self.operations.values())}
        return Plan(
            self.name,
            self.numbers["micro_batches"],
            tuple(order),
            self.slots,
            tuple(sorted(self.waits, key=lambda wait: order[wait.waiter])),
            self.cluster,
            self.numbers["staleness"],
            self.tables,
        )

    def _once(self, what: str, line: _Line, help: str = "") -> None:
        first = self.first_lines.setdefault(what, line.number)
        if first != line.number:
            raise line.error(f"`{what}` is already on line {first}", 0, help)

    def _setting(self, line: _Line) -> None:
        word = line.word("a setting")
        if word == "plan":
            self.name = line.word("the plan's name")
        elif word == "cluster":
            self.cluster = line.word("a way to cluster", ("keys", "none")) == "keys"
        elif word == "tables":
            self.tables = Tables(line.word("a kind of tables", [kind.value for kind in Tables]))
        elif word == "slots":
            buffer = Buffer(line.word("a ring buffer", _RINGS))
            self.slots[buffer] = line.integer("slots", range(1, MAX_REACH + 1))
            word = f"slots {buffer}"
        else:
            self.numbers[word] = line.integer(word, _NUMBER_SETTINGS[word])
        self._once(word, line)

    def _instance(self, line: _Line) -> Operation:
        """Reads `dense.0[t+1]`."""
        kind = Kind(line.word("an operation", _KINDS))
        number, primes = None, 0
        if kind.per_micro_batch:
            line.expect(".")
            number = line.integer("the micro-batch", range(self.numbers["micro_batches"]))
        elif kind is Kind.SYNC:
            line.expect(".")
            number = line.integer("a sync's distance", range(1, MAX_REACH + 1))
        while line.accept("'"):
            primes += 1
            if primes > MAX_PRIMES:
                raise line.error(f"a name holds at most {MAX_PRIMES} primes", line.taken - 1)
        line.expect("[")
        lead = line.batch()
        line.expect("]")
        return Operation(kind, number, lead, primes=primes)

    def _operation(self, line: _Line) -> None:
        head = self._instance(line)
        self._once(head.name, line, f"to run it twice, call this one `{head.name}'`")
        if head.kind.copies_rows and not self.tables.cached:
            cause = f"resident tables are used in place, so they have no `{head.kind}`"
            raise line.error(cause, 0, "remove it, or write `tables both`")
        line.expect("on")
        stream = line.word("a stream's name")
        if head.kind.record.work is Work.USER and stream != HOST:
            cause = f"`{head.kind}` runs the user's code, so it must be on `{HOST}`"
            raise line.error(cause, line.taken - 1)
        condition = Keys(self._batches(line, "if", head), self._batches(line, "unless", head))
        self.operations[head.name] = Operation(
            head.kind, head.number, head.lead, stream, condition, head.primes, line.number
        )
        if len(self.operations) > MAX_OPERATIONS:
            raise line.error(f"a plan holds at most {MAX_OPERATIONS:,} operations", 0)
        if len({operation.stream for operation in self.operations.values()}) > MAX_STREAMS:
            raise line.error(f"a plan holds at most {MAX_STREAMS} streams", 0)

    def _batches(self, line: _Line, word: str, head: Operation) -> frozenset[int]:
        """Reads `unless in t, t-1`, counting the batches from the operation's own."""
        if not line.accept(word):
            return frozenset()
        if not head.kind.record.selects_by:
            *others, last = (kind for kind in Kind if kind.record.selects_by)
            raise line.error(f"only {', '.join(others)} and {last} select keys", line.taken - 1)
        line.expect("in")
        batches: set[int] = set()
        while not batches or line.accept(","):
            start = line.taken
            batches.add(line.batch() - head.lead)
            if head.kind.record.selects_by == "other" and 0 in batches:
                raise line.error(f"{head} can select keys only by other batches", start)
            if head.kind.record.selects_by == "earlier" and max(batches) >= 0:
                cause = f"{head} can select keys only by earlier batches"
                raise line.error(cause, start, "the user may stop before a later one is trained")
        return frozenset(batches)

    def _wait(self, line: _Line) -> None:
        line.expect("wait")
        waiter, waiter_shift = self._reference(line)
        line.expect("for")
        target, target_shift = self._reference(line)
        self.waits.append(Wait(waiter, target, waiter_shift - target_shift, line.number))
        if len(self.waits) > MAX_WAITS:
            raise line.error(f"a plan holds at most {MAX_WAITS:,} waits", 0)

    def _reference(self, line: _Line) -> tuple[Operation, int]:
        """An operation of the plan, and the iteration in which it works on the batch named."""
        start = line.taken
        head = self._instance(line)
        if head.name not in self.operations:
            raise line.error(f"the plan has no operation `{head.name}`", start)
        operation = self.operations[head.name]
        return operation, head.lead - operation.lead


def parse_plan(text: str, file: str = "<plan>") -> Plan:
    if len(text) > MAX_CHARACTERS:
        raise PlanSyntaxError(f"{file}: a plan holds at most {MAX_CHARACTERS:,} characters")
    lines = (_Line(file, number, line) for number, line in enumerate(lines_of(text), 1))
    return _Reader().read([line for line in lines if line.tokens])


def read_plan(path: Path) -> Plan:
    with reporting_os_errors(f"cannot read {path}", PlanError), path.open("rb") as file:
        data = file.read(4 * MAX_CHARACTERS + 4)
    # Like JSON, a plan begins with ASCII. Only its comments may hold more, in whatever encoding.
    return parse_plan(data.decode(json.detect_encoding(data), "replace"), str(path))
