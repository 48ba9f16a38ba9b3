"""From a program to a proved package."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from nestc.cluster import DEFAULT_CLUSTER, Cluster
from nestc.prover import Proof, prove
from nestc.prover.separability import with_separability
from nestc.record import record_text
from nestc.scheduler import plan_of
from nestc.scheduler.sharding import Choice
from nestc.scheduler.storage import Storage, stated_storage, tables_for, under_plan
from nestc.search import Search, Space, settings_for
from nestc.simulator.estimate import CostModel
from nestc_codegen import render
from nestc_dsl import load
from nestc_dsl.program import Program
from nestc_runtime.core.whole_files import whole_folder, write_texts
from nestc_runtime.errors import NestError, PlanError, reporting_os_errors
from nestc_runtime.plan import (
    Buffer,
    Kind,
    Plan,
    Tables,
    accesses,
    format_plan,
    plan_digest,
    read_plan,
)


@dataclass(frozen=True)
class Package:
    """The files of a generated package. There is no way to get one whose plan is not proved."""

    plan: Plan
    proof: Proof
    files: Mapping[str, str]
    sharding: Mapping[str, Choice]
    storage: Mapping[str, Storage]
    search: Search = field(compare=False, repr=False)  # with the predicted step

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def summary(self) -> dict[str, object]:
        plan = self.plan
        fetched = max(
            fetch.lead for fetch in plan.of_kind(Kind.RETRIEVE) or plan.of_kind(Kind.INDEX)
        )
        touched = (a.buffer for o in plan.operations for a in accesses(o, plan))
        return {
            "lookahead": max(0, fetched - plan.of_kind(Kind.UPDATE)[0].lead - plan.staleness),
            "micro_batches": plan.micro_batches,
            "cluster": "keys" if plan.cluster else "none",
            "early_rows": bool(plan.of_kind(Kind.EARLY)),
            "balance": "tokens" if plan.balances else "none",
            "staleness": plan.staleness,
            "streams": len(plan.streams),
            "operations": len(plan.operations),
            "waits": len(plan.waits),
            "collectives": sum(buffer is Buffer.NETWORK for buffer in touched),
        }

    def write(self, directory: Path) -> Path:
        """Makes `directory/name` whole or not at all, keeping any files that the user added."""
        target = directory / self.name
        with reporting_os_errors(f"cannot write {target}"):
            _refuse_foreign(target)
            with whole_folder(target) as draft:
                write_texts(self.files, draft)
        return target


class Scheduled(NamedTuple):
    search: Search
    plan: Plan
    proof: Proof


def compile_program(
    program: Program, plan_path: Path | None = None, cluster: Cluster = DEFAULT_CLUSTER
) -> Package:
    search, plan, proof = scheduled(program, plan_path, cluster)
    settings, text = search.settings, format_plan(plan)
    certificate = json.dumps(proof.to_json() | {"plan_sha256": plan_digest(text)}, indent=2)
    files = render(settings.placed(program, plan), text, certificate + "\n")
    files["program.json"] = record_text(program)
    return Package(plan, proof, files, settings.sharding, settings.storage, search)


def scheduled(program: Program, plan_path: Path | None, cluster: Cluster) -> Scheduled:
    """Chooses a schedule, or takes a hand-written plan. Raises `Refuted` unless it is proved."""
    own = None if plan_path is None else _plan_from(plan_path, program)
    search = Search(Space(program, CostModel(cluster), own))
    plan = own or plan_of(search.settings)
    return Scheduled(search, plan, proof_of(plan, program))


def proof_of(plan: Plan, program: Program) -> Proof:
    evicts = any(table.evict_after for table in program.tables)
    return with_separability(prove(plan, evicts), program)


def prove_file(path: Path, overrides: Mapping[str, str]) -> Proof:
    """Proves a `.plan` file, or the plan that the compiler makes for a program."""
    if path.suffix.lower() != ".plan":
        program = load(path, overrides)
        return with_separability(prove(plan_for(program)), program)
    if overrides:
        raise PlanError(f"--set changes a program; edit {path} to change the plan")
    return with_separability(prove(read_plan(path)), None)


def plan_for(program: Program, cluster: Cluster = DEFAULT_CLUSTER) -> Plan:
    return plan_of(settings_for(program, cluster))


def _plan_from(path: Path, program: Program) -> Plan:
    """Reads a hand-written plan, and checks that it has the operations this program needs."""
    plan = read_plan(path)
    if program.train.clip_norm is not None and not plan.of_kind(Kind.NORM):
        raise PlanError(
            f"{path} has no `norm` operation, which the program's `clip_norm` needs\n"
            "help: add `norm[t] on STREAM` after the last `gradients`, and before `allreduce[t]`"
        )
    replicates = any(table.shard == "replicated" and not table.frozen for table in program.tables)
    if (replicates or program.schedule.groups > 1) and not plan.of_kind(Kind.MERGE):
        raise PlanError(
            f"{path} has no `merge` operation, which `groups` and replicated tables need\n"
            "help: add `merge[t] on STREAM` after the last `gradients`, "
            "or set `shard = rows`, `groups = 1`"
        )
    if program.schedule.balance == "tokens" and not plan.balances:
        raise PlanError(
            f"{path} has no `balance` operation, which the program's `balance = tokens` needs\n"
            "help: add `balance[t] on STREAM` between `read` and `prefetch`, "
            "or set `balance = none`"
        )
    needed = tables_for(under_plan(stated_storage(program), program, plan.tables))
    if program.tables and plan.tables not in (needed, Tables.BOTH):
        raise PlanError(
            f"{path} has `tables {plan.tables}`, but the program needs `tables {needed}`\n"
            "help: `store = device` makes a table resident, and `memory` or `disk` cached"
        )
    # Only the program can give up exactness, so the plan is held to the program's bound.
    return replace(plan, name=program.name, staleness=program.schedule.staleness)


def _refuse_foreign(target: Path) -> None:
    is_ours = (target / "proof.json").exists() or (target / "schedule.plan").exists()
    if os.path.lexists(target) and not is_ours and (not target.is_dir() or any(target.iterdir())):
        raise NestError(f"{target} exists and is not a generated package; choose another folder")
