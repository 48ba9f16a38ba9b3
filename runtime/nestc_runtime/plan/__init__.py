"""The `Plan`: one loop body that the prover checks, a package carries and the executor runs."""

from nestc_runtime.plan.effects import Access, Mode, accesses
from nestc_runtime.plan.kinds import ROW_COPIES, Buffer, Kind, Work
from nestc_runtime.plan.model import (
    HOST,
    Keys,
    Operation,
    Plan,
    Tables,
    Wait,
    batch_name,
)
from nestc_runtime.plan.parser import PlanSyntaxError, parse_plan, read_plan
from nestc_runtime.plan.printer import format_plan, format_wait, plan_digest

__all__ = [
    "HOST",
    "ROW_COPIES",
    "Access",
    "Buffer",
    "Keys",
    "Kind",
    "Mode",
    "Operation",
    "Plan",
    "PlanSyntaxError",
    "Tables",
    "Wait",
    "Work",
    "accesses",
    "batch_name",
    "format_plan",
    "format_wait",
    "parse_plan",
    "plan_digest",
    "read_plan",
]
