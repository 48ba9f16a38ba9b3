"""Which attention kernels a program needs."""

from typing import NamedTuple, cast

from nestc_codegen.operations import fusion_of
from nestc_dsl.program import Program, Vector


class Form(NamedTuple):
    """What a kernel's text depends on."""

    kind: str
    timed: bool

    @property
    def name(self) -> str:
        return f"{self.kind}_timed" if self.timed else self.kind

    @property
    def biases(self) -> tuple[str, ...]:
        return ("distance", "gap") if self.timed else ("distance",)

    @property
    def in_scores(self) -> tuple[str, ...]:
        """HSTU adds its biases to the scores."""
        return self.biases if self.kind == "hstu" else ()

    @property
    def in_channels(self) -> tuple[str, ...]:
        """FuXi gives each a channel of the result."""
        return self.biases if self.kind == "fuxi" else ()

    @property
    def channels(self) -> int:
        return 1 + len(self.in_channels)


class Attention(NamedTuple):
    form: Form
    heads: int
    dim: int  # of one head


def attention_of(program: Program) -> list[Attention]:
    """One for each form and size, however many blocks and layers have it."""
    found = set()
    for node in program.nodes:
        if fusion_of(node) == "attention":
            heads, width = cast(int, node.options["heads"]), cast(Vector, node.type).width
            found.add(Attention(Form(node.op, timed=len(node.args) > 1), heads, width // heads))
    return sorted(found)
