"""Between lexer and parser: brackets are matched, and statements get their ends and keywords."""

from collections.abc import Iterable, Iterator

from lark import Token

from nestc_dsl import limits
from nestc_dsl.errors import ProgramError, nearest
from nestc_dsl.source import Source, Span

END = "_END"
KEYWORDS = (
    *("pipeline", "const", "input", "table", "graph"),
    *("loss", "metric", "output", "train", "schedule"),
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def span_of(token: Token, source: Source) -> Span:
    start = token.start_pos or 0
    return Span(source, start, start + len(token))


def within_limits(tokens: Iterable[Token], source: Source) -> Iterator[Token]:
    for count, token in enumerate(tokens, 1):
        if count > limits.TOKENS:
            cause = f"the program is too long: the limit is {limits.TOKENS:,} words and signs"
            raise ProgramError(cause, span_of(token, source))
        if token.type == "NAME" and len(token) > limits.NAME_LENGTH:
            cause = f"this name is too long: the limit is {limits.NAME_LENGTH} characters"
            raise ProgramError(cause, span_of(token, source))
        yield token


def join_lines(tokens: Iterable[Token], source: Source) -> list[Token]:
    """Drops the line ends inside `(` and `[`, and those that end no statement.

    All brackets are matched before any parsing, so that one left open is blamed where it stands.
    """
    kept: list[Token] = []
    opened: list[Token] = []
    for token in tokens:
        if token.value in _CLOSERS:
            _open(opened, token, source)
        elif token.value in _CLOSERS.values():
            _close(opened, token, source)
        elif token.type == END:
            continues = token.value == "\n" and opened and opened[-1].value != "{"
            if continues or not kept or kept[-1].type == END:
                continue
        kept.append(token)
    if opened:
        raise _never_closed(opened[-1], source)
    return kept


def mark_statements(tokens: list[Token], source: Source) -> Iterator[Token]:
    """Makes a keyword of each top-level statement's first word, and ends the last statement."""
    depth, at_start = 0, True
    for token in tokens:
        if at_start and token.value != "{":
            token = _keyword(token, source)
        depth += (token.value == "{") - (token.value == "}")
        at_start = token.type == END and depth == 0
        yield token
    if not at_start:
        yield Token(END, "", len(source.text))


def _keyword(token: Token, source: Source) -> Token:
    if token.type != "NAME":
        return token
    if token.value not in KEYWORDS:
        cause = f"unknown statement `{token}`"
        raise ProgramError(cause, span_of(token, source), nearest(token, KEYWORDS))
    return token.update(type=token.upper())


def _open(opened: list[Token], token: Token, source: Source) -> None:
    if len(opened) == limits.NESTING:
        raise ProgramError(
            f"brackets are nested too deeply: the limit is {limits.NESTING}",
            span_of(token, source),
            "give an inner part a name of its own",
        )
    opened.append(token)


def _close(opened: list[Token], token: Token, source: Source) -> None:
    if opened and _CLOSERS[opened[-1].value] == token.value:
        opened.pop()
    elif any(_CLOSERS[outer.value] == token.value for outer in opened):
        raise _never_closed(opened[-1], source)
    else:
        raise ProgramError(f"this `{token}` closes nothing", span_of(token, source))


def _never_closed(token: Token, source: Source) -> ProgramError:
    cause = f"this `{token}` is never closed"
    return ProgramError(cause, span_of(token, source), f"add a `{_CLOSERS[token.value]}`")
