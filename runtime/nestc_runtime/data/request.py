"""What is to be read from each file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from nestc_runtime.spec import Input


@dataclass(frozen=True)
class Request:
    declared: Sequence[Input]  # all the inputs, in the order of a file with no header
    needed: Sequence[Input]  # those to read
    header: bool | None  # whether each text file has one; None finds out
    quotes: bool  # False reads `"` as text
    keeps_empty_rows: bool = False  # a line of bare separators is a row
    numbering: str = "give each input its `column = N`"  # how a user picks columns by number

    def without(self, inputs: Collection[Input]) -> Self:
        declared = [each for each in self.declared if each not in inputs]
        needed = [each for each in self.needed if each not in inputs]
        return replace(self, declared=declared, needed=needed)
