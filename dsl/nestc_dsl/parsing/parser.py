"""From a file to a syntax tree, with lark's LALR parser, or to a diagnostic in plain words."""

import json
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import cast

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.exceptions import VisitError

from nestc_dsl import limits
from nestc_dsl.errors import ProgramError, either, quote
from nestc_dsl.parsing.builder import Builder
from nestc_dsl.parsing.syntax import Expression, Statement
from nestc_dsl.parsing.tokens import END, join_lines, mark_statements, span_of, within_limits
from nestc_dsl.source import Source, Span

_EXPECTED = {
    "NAME": "a name",
    "COLON": "`:`",
    "EQUAL": "`=`",
    "LPAR": "`(`",
    "LBRACE": "`{`",
    "DOTS": "`..`",
    "COMMA": "`,`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "RBRACE": "`}`",
    END: "the end of the line",
    "$END": "nothing more",
}


def parse_program(source: Source) -> list[Statement]:
    tokens = mark_statements(_lex(source, 0), source)
    return cast(list[Statement], _parse(tokens, source))


def parse_expression(source: Source, start: int) -> Expression:
    """The expression that runs from `start` to the end of the text."""
    return cast(Expression, _parse([Token("_VALUE", ""), *_lex(source, start)], source))


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic")


def _lex(source: Source, start: int) -> list[Token]:
    text = " " * start + source.text[start:]
    try:
        return join_lines(within_limits(_lark().lex(text), source), source)
    except UnexpectedCharacters as error:
        position = error.pos_in_stream or 0
        raise _bad_character(Span(source, position, position + 1)) from None


def _parse(tokens: Iterable[Token], source: Source) -> object:
    parser = _lark().parse_interactive()
    try:
        for token in tokens:
            parser.feed_token(token)
        tree = parser.feed_token(Token("$END", "", len(source.text)))
        return Builder(source).transform(tree)
    except UnexpectedToken as error:
        accepted = parser.accepts()  # type: ignore[no-untyped-call]
        raise _bad_token(span_of(error.token, source), accepted) from None
    except VisitError as error:
        raise error.orig_exc from None


def _bad_character(span: Span) -> ProgramError:
    character = span.text
    if character in "\"'":
        return ProgramError("this string is not closed on its line", span)
    if character.isascii() and character.isprintable():
        return ProgramError(f"unexpected character `{character}`", span)
    code = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    help = "outside comments and strings, a program is written in ASCII"
    return ProgramError(f"unexpected character {code}", span, help)


def _bad_token(span: Span, accepted: set[str]) -> ProgramError:
    found = quote(span) if span.text.strip() else "the end of the line"
    help = "a comment starts with `#`" if span.text == "//" else None
    return ProgramError(f"expected {_expectation(accepted)}, but found {found}", span, help)


def _expectation(accepted: set[str]) -> str:
    if "PIPELINE" in accepted:
        return "a statement"
    if "NUMBER" in accepted:
        return "a value"
    # Leave out what would only put the mistake off: a longer name or value, or a new line.
    if "STAR" in accepted:
        accepted = accepted - {"LPAR", "LBRACE", "EQUAL"}
    elif accepted & {"COLON", "EQUAL", "LPAR"}:
        accepted = accepted - {"LBRACE"}
    elif accepted & {"LBRACE", "NAME"}:
        accepted = accepted - {END}
    return either(words for kind, words in _EXPECTED.items() if kind in accepted)


def read_text(path: Path) -> str:
    """A program's text, however an editor saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ProgramError(f"cannot read {path}: {reason}") from None
    _check_size(str(path), len(data))
    text = _decode(data)
    if "\0" in text:
        raise ProgramError(f"{path} is not a text file", help="a program is a `.nest` text file")
    return text


def source_of(name: str, text: str) -> Source:
    """The text with plain line ends, and without the marks that editors put around it."""
    _check_size(name, len(text))
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    return Source(name, text.replace("\r\n", "\n").replace("\r", "\n"))


def _check_size(name: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ProgramError(
            f"{name} is too large for a program: the limit is {limits.FILE_BYTES:,} bytes",
            help="a range such as `t{1..1000}` repeats a declaration",
        )


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # as data files are, whose text its strings name
