"""What a fused kernel computes: one description, from which both back ends are written.

Statements are Python over whole vectors. `gate(x, v)` is zero where x is at most 0, and else v.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from nestc_codegen.operations import ELEMENTWISE
from nestc_runtime.fused.kernels import Role, rounds


@dataclass(frozen=True)
class Operand:
    name: str
    role: Role
    narrow: bool = False  # one float a row, which spreads over the width

    @property
    def per_row(self) -> bool:
        return self.role not in ("lists", "bias")

    @property
    def learns(self) -> bool:
        return self.role != "fixed"


@dataclass(frozen=True)
class Term:
    name: str
    op: str
    args: tuple[str, ...]  # operands, earlier terms and literals

    @property
    def statement(self) -> str:
        return f"{self.name} = {ELEMENTWISE[self.op].value.format(*self.args)}"


@dataclass(frozen=True)
class Formula:
    """A function of each row. If it is `pooled`, the results of each list are added up."""

    width: int
    operands: tuple[Operand, ...]
    terms: tuple[Term, ...]
    pooled: bool = False

    @property
    def result(self) -> str:
        return self.terms[-1].name if self.terms else self.operands[0].name

    @property
    def stem(self) -> str:
        """What it does, as a name."""
        steps = [term.op for term in self.terms]
        roles = {operand.role for operand in self.operands}
        if "bias" in roles:
            steps[0] = "bias"
        steps = ["gather"] * ("gathered" in roles) + steps[:3] + ["sum"] * self.pooled
        return f"{'_'.join(steps)}_{self.width}"

    @property
    def forward(self) -> list[str]:
        return [term.statement for term in self.terms]

    @property
    def backward(self) -> list[str]:
        """Finds each operand's gradient `d_NAME` from the result's, after the values it needs."""
        again = [term.statement for term in self.terms if self._recomputes(term)]
        return again + self._gradients

    @property
    def reads_result(self) -> bool:
        """Whether the backward pass reads the stored result, which spares it the operands."""
        return bool(self.terms) and not self.pooled and self.result in self._gradients_read

    @cached_property
    def read_again(self) -> frozenset[str]:
        """The values that the backward pass needs."""
        needed = set(self._gradients_read)
        for term in reversed(self.terms):
            if term.name in needed and not (term.name == self.result and self.reads_result):
                needed.update(term.args)
        return frozenset(needed)

    @property
    def overwrites(self) -> bool:
        """Whether the result may take the place of the matrix product that it is made from."""
        first = self.operands[0]
        return first.role == "product" and not self.pooled and first.name not in self.read_again

    @property
    def rounds(self) -> bool:
        return rounds([operand.role for operand in self.operands], self.pooled)

    @property
    def unaligned(self) -> list[str]:
        """The kernels' arguments that hold no rows of the width, and so may begin anywhere."""
        offsets = [f"{x.name}_offsets" for x in self.operands if x.role == "gathered"]
        narrow = [
            f"{x.name}_{end}" for x in self.operands if x.narrow for end in ("in", "gradient")
        ]
        return ["starts", *offsets, *narrow]

    def _recomputes(self, term: Term) -> bool:
        return term.name in self.read_again and not (term.name == self.result and self.reads_result)

    @cached_property
    def _gradients_read(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", " ".join(self._gradients)))

    @cached_property
    def _gradients(self) -> list[str]:
        learning = {operand.name for operand in self.operands if operand.learns}
        for term in self.terms:
            if learning.intersection(term.args):
                learning.add(term.name)
        statements, begun = [], set()
        for term in reversed(self.terms):
            for name, rule in zip(term.args, ELEMENTWISE[term.op].gradients, strict=True):
                if name in learning:
                    share = rule.format(*term.args, y=term.name, d=f"d_{term.name}")
                    statements.append(f"d_{name} {'+=' if name in begun else '='} {share}")
                    begun.add(name)
        return statements


@dataclass(frozen=True)
class Pairs:
    """Every pair's dot product, of vectors that come in blocks `[count, rows, width]`."""

    width: int
    counts: tuple[int, ...]

    @property
    def stem(self) -> str:
        return f"pairs_{self.vectors}_of_{self.width}"

    @property
    def vectors(self) -> int:
        return sum(self.counts)

    @property
    def products(self) -> int:
        return self.vectors * (self.vectors - 1) // 2

    @property
    def blocks(self) -> list[tuple[str, int, int]]:
        """Each block's name, its first vector, and the one after its last."""
        return [
            (f"block_{n}", sum(self.counts[:n]), sum(self.counts[: n + 1]))
            for n in range(len(self.counts))
        ]
