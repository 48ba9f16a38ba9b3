"""Fills the kernel templates."""

import ast
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2

from nestc_codegen.kernels import tiles
from nestc_codegen.kernels.attention import Attention
from nestc_codegen.kernels.formulas import Formula, Pairs
from nestc_codegen.kernels.optimizers import Rule, rule_of
from nestc_codegen.syntax import GENERATED, Import, import_lines
from nestc_runtime.spec import GAP_BUCKETS, SUM_CHUNK, DType, Group, Precision

FILES = ("kernels_host.py", "kernels_triton.py")
_VECTOR_FUNCTIONS = ("dither", "dot", "gate", "load", "prefetch", "sqrt", "store", "zeros")


@dataclass(frozen=True)
class Update:
    """A width, type and optimizer. Groups that differ only in learning rate share one."""

    name: str
    family: str  # the name, without the version that tells formulas apart
    dim: int
    dtype: DType
    rule: Rule
    stochastic: bool  # its rounding

    @property
    def class_name(self) -> str:
        return re.sub(r"(?<!\d)_", "", self.name.title())


def render_kernels(
    groups: Sequence[Group],
    fused: Mapping[Formula | Pairs, str] | None = None,
    attention: Sequence[Attention] = (),
    precision: Precision = "fp32",
    picked_widths: Sequence[int] = (),
) -> dict[str, str]:
    """The text of each kernel module, by file name. Their `KERNELS` follow `groups`.

    `precision` is that of the training pass's matrix products. `picked_widths` are those of
    the sampled softmaxes whose samples or tokens pick their own negatives.
    """
    updates: list[Update] = []
    of_groups = [_shared_update(group, updates) for group in groups]
    context = {
        "groups": of_groups,
        "updates": updates,
        "fused": fused or {},
        "attention": attention,
        "precision": precision,
        "picked_widths": picked_widths,
        "dims": sorted({update.dim for update in updates}),
        "layouts": sorted({(update.dim, update.rule.state_width) for update in updates}),
    }
    templates = _environment()
    texts = {name: templates.get_template(f"{name}.jinja").render(context) for name in FILES}
    # Python writes 1e+16 where formatters write 1e16.
    return {name: _tidied(re.sub(r"(?<=\de)\+", "", text)) for name, text in texts.items()}


def _tidied(text: str) -> str:
    """Imports just those of the runtime's functions that the kernels call."""
    known = "arrays", "host_kernel", "in_parallel", "scratch", *_VECTOR_FUNCTIONS
    called = (name for name in known if re.search(rf"(?<![\w.]){name}\(|@{name}", text))
    imports = import_lines(Import(GENERATED, name) for name in ("GroupKernels", *called))
    return text.replace("RUNTIME_IMPORTS", "\n".join(imports))


def _shared_update(group: Group, updates: list[Update]) -> Update:
    """Finds the group's update in the list, adding it if it is new."""
    family = f"{group.optimizer.name}_{group.dim}_{group.dtype}".removesuffix("_fp32")
    if stochastic := group.rounding == "stochastic":
        family += "_stochastic"
    rule = rule_of(group.optimizer, group.dim)
    alike = [other for other in updates if other.family == family]
    for other in alike:
        if other.rule == rule:
            return other
    suffix = f"_v{len(alike) + 1}" if alike else ""
    updates.append(Update(family + suffix, family, group.dim, group.dtype, rule, stochastic))
    return updates[-1]


@functools.cache
def _environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("nestc_codegen.kernels"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(tiles=tiles, GAP_BUCKETS=GAP_BUCKETS, SUM_CHUNK=SUM_CHUNK)
    templates.tests["pairs"] = lambda kernel: isinstance(kernel, Pairs)
    templates.filters["in_triton"] = _in_triton
    return templates


def _in_triton(statement: str) -> str:
    return ast.unparse(_ExactlyRounded().visit(ast.parse(statement)))


class _ExactlyRounded(ast.NodeTransformer):
    """Triton's own `/` and `sqrt` are approximate on a GPU."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Div):
            return ast.Call(ast.Name("tl.div_rn"), [node.left, node.right], [])
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Name("tl.sqrt_rn") if node.id == "sqrt" else node
