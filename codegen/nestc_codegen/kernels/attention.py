"""Which kernels a program's attention and sampled softmaxes need."""

from typing import NamedTuple, cast

from nestc_codegen.operations import fusion_of
from nestc_dsl.program import Program, Vector

_KINDS = {"hstu": "hstu", "fuxi": "fuxi", "transformer": "softmax"}


class Form(NamedTuple):
    """What a kernel's text depends on."""

    kind: str
    timed: bool

    @property
    def name(self) -> str:
        return f"{self.kind}_timed" if self.timed else self.kind

    @property
    def biases(self) -> tuple[str, ...]:
        by_distance = () if self.normalized else ("distance",)
        return (*by_distance, "gap") if self.timed else by_distance

    @property
    def bias_operands(self) -> list[str]:
        return [f"by_{bias}" for bias in self.biases] + ["times"] * self.timed

    @property
    def normalized(self) -> bool:
        """Whether a query's weights are a softmax of its scores, rather than each one's SiLU."""
        return self.kind == "softmax"

    @property
    def in_scores(self) -> tuple[str, ...]:
        """HSTU and the transformer add their biases to the scores."""
        return () if self.kind == "fuxi" else self.biases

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
    cached: bool = False  # whether a server may attend to its cached keys and values


def attention_of(program: Program) -> list[Attention]:
    """One for each form and size, however many blocks and layers have it."""
    cached: dict[Attention, bool] = {}
    for node in program.nodes:
        if fusion_of(node) == "attention":
            heads, width = cast(int, node.options["heads"]), cast(Vector, node.type).width
            form = Form(_KINDS[node.op], timed=len(node.args) > 1)
            shape = Attention(form, heads, width // heads)
            cached[shape] = cached.get(shape, False) or "candidates" in node.options
    return sorted(shape._replace(cached=is_cached) for shape, is_cached in cached.items())


def picked_widths_of(program: Program) -> list[int]:
    """The widths at which a sampled softmax scores each sample's or token's own negatives."""
    softmaxes = (node for node in program.nodes if fusion_of(node) == "picks")
    picking = (node for node in softmaxes if node.options["per"] != "step")
    return sorted({cast(Vector, node.args[0].type).width for node in picking})
