"""A program's text, and places in it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The characters `source.text[start:end]`. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def line_text(self) -> str:
        """The whole line on which the span starts."""
        return self.source.text[self.start - self.column + 1 :].partition("\n")[0]

    def to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"
