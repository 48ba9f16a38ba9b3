"""Puts a generated package together."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from nestc_codegen.dense.module import dense_source
from nestc_codegen.fusion.regions import fuse
from nestc_codegen.fusion.source import fused_source
from nestc_codegen.kernels import render_kernels
from nestc_codegen.kernels.attention import attention_of, picked_widths_of
from nestc_codegen.lower import lower
from nestc_codegen.syntax import import_lines, literal
from nestc_dsl.program import Program
from nestc_runtime.spec import PACKAGE_VERSION

TEMPLATES = Environment(
    loader=PackageLoader("nestc_codegen"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["lines"] = "\n".join


def render(program: Program, plan_text: str, proof_json: str) -> dict[str, str]:
    """The text of each of the package's files, by name: the same bytes for the same input."""
    spec = lower(program)
    source = literal(spec)
    fillings: dict[str, dict[str, object]] = {
        "__init__.py": {"version": PACKAGE_VERSION},
        "spec.py": {"imports": import_lines(source.imports), "spec": source.lines(head="SPEC = ")},
        "dense.py": {"dense": dense_source(program)},
    }
    fused = fuse(program)
    if fused.kernels:
        fillings["fused.py"] = {"fused": fused_source(program, fused)}
    return {
        **{name: TEMPLATES.get_template(f"{name}.jinja").render(f) for name, f in fillings.items()},
        **render_kernels(
            spec.groups,
            fused.kernels,
            attention_of(program),
            spec.precision,
            picked_widths_of(program),
        ),
        "schedule.plan": plan_text,
        "proof.json": proof_json,
    }
