"""The one error of the language, and how it is shown."""

from collections.abc import Collection, Iterable
from difflib import SequenceMatcher, get_close_matches

from nestc_dsl.source import Span

_LINE_WIDTH = 120
_LISTED_NAMES = 12
_FROM_TORCH = {"detach": "stop_gradient", "pos_weight": "sample_weight"}


class ProgramError(Exception):
    """A program is refused. `str()` is the finished diagnostic."""

    def __init__(self, cause: str, span: Span | None = None, help: str | None = None) -> None:
        super().__init__(cause, span, help)
        self.cause = cause
        self.span = span
        self.help = help

    def __str__(self) -> str:
        lines = [f"error: {self.cause}"]
        if self.span:
            lines += excerpt(self.span)
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(map(_printable, lines))


def excerpt(span: Span) -> list[str]:
    """Where it is, its line, and carets under it."""
    line, offset = span.line_text, span.column - 1
    if len(line) > _LINE_WIDTH:
        start = max(0, offset - _LINE_WIDTH // 2)
        before = "..." if start else ""
        after = "..." if start + _LINE_WIDTH < len(line) else ""
        line = before + line[start : start + _LINE_WIDTH] + after
        offset += len(before) - start
    carets = "^" * max(1, min(span.end - span.start, len(line) - offset))
    margin = " " * len(str(span.line))
    return [
        _printable(f"{margin}--> {span}"),
        f"{span.line} | {_printable(line)}".rstrip(),
        f"{margin} | {' ' * offset}{carets}",
    ]


def _printable(line: str) -> str:
    """One character for one, so the caret stays in place, and nothing that drives a terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in line)


def quote(span: Span) -> str:
    """A piece of the program, short enough for a message."""
    text = " ".join(span.text.split())
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"


def either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def nearest(name: str, known: Collection[str]) -> str | None:
    """Help for a name that is not among those known."""
    return did_you_mean(name, known) or expected(known)


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The closest known name, or up to three that are equally close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    if _FROM_TORCH.get(name) in by_lower:
        return f"did you mean `{_FROM_TORCH[name]}`?"
    close = get_close_matches(name.lower(), by_lower)
    scores = [SequenceMatcher(None, candidate, name.lower()).ratio() for candidate in close]
    best = sorted(
        by_lower[candidate] for candidate in close[: scores.count(max(scores, default=0))]
    )
    return f"did you mean {either(f'`{match}`' for match in best)}?" if best else None


def expected(known: Collection[str]) -> str | None:
    """All the known names, if they are few."""
    if 0 < len(known) <= _LISTED_NAMES:
        return "expected " + either(f"`{name}`" for name in known)
    return None
