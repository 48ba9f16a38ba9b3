"""What `simulate` and `tune` share: learning about the machines and the data."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nestc.cli.job_options import DATA_HELP
from nestc.cli.launch import local_ranks, run_job
from nestc.cli.options import TextOptions
from nestc.cli.output import count, show_note
from nestc.cluster import DEFAULT_CLUSTER, MAX_WORKERS, Cluster, read_cluster
from nestc_runtime.data.paths import local_files
from nestc_runtime.job.findings import Probe, Survey
from nestc_runtime.job.tasks import Study

if TYPE_CHECKING:
    from nestc.simulator.prediction import Simulator
    from nestc_dsl.program import Program

Workers = Annotated[
    int | None, Option(metavar="N", min=1, max=MAX_WORKERS, help="If not the cluster's number.")
]
Data = Annotated[
    str | None, Option(metavar="PATH", help=f"{DATA_HELP} Its ids replace the cluster's skew.")
]
Calibrate = Annotated[
    bool, Option("--calibrate", help="Time a short real run, and predict with its speeds.")
]


@dataclass(frozen=True)
class Sources:
    cluster: Path | None
    workers: int | None
    data: str | None
    calibrates: bool
    ranks: int | None
    device: str
    text: TextOptions

    def __post_init__(self) -> None:
        if not self.calibrates and (self.ranks or self.device != "auto"):
            hint = "'--ranks'" if self.ranks else "'--device'"
            raise typer.BadParameter("it is for --calibrate; see --workers", param_hint=hint)

    def machines(self) -> Cluster:
        """The cluster to simulate. With --calibrate and no --cluster, it is the ranks that ran."""
        cluster = read_cluster(self.cluster)
        ran = self.ranks or int(os.environ.get("WORLD_SIZE", "1"))
        unstated = ran if self.calibrates and self.cluster is None else cluster.workers
        return replace(cluster, workers=self.workers or unstated)

    def simulator(self, file: Path, program: "Program") -> "Simulator | None":
        """Returns None on torchrun's other ranks, which only take part in the short run."""
        from nestc.compiler import compile_program
        from nestc.simulator.prediction import Simulator

        cluster = self.machines()
        self._note_assumptions(program, cluster)
        if self.data is None and not self.calibrates:
            return Simulator(cluster)
        if self.data is not None:
            local_files(self.data, show_note)
        task = Study(
            self.data, -(-program.train.batch // cluster.workers), self.calibrates, **self.text
        )
        package = compile_program(program, cluster=cluster)
        if not (report := run_job(file, package, task, local_ranks(self.ranks), self.device)):
            return None
        simulator = Simulator(cluster, Survey.from_json(report["survey"]))
        if not self.calibrates:
            return simulator
        probe = Probe.from_json(report["probe"])
        show_note(_measured(probe))
        simulator = simulator.calibrated(program, probe)
        return simulator if self.cluster else simulator.on_links_of(probe)

    def _note_assumptions(self, program: "Program", cluster: Cluster) -> None:
        from nestc.workload import DYNAMIC_ROWS

        if (batch := program.train.batch) < cluster.workers:
            show_note(f"`batch` is global: {batch:,} samples leave some of the workers idle")
        if self.data is None and any(table.rows is None for table in program.tables):
            show_note(f"there is no --data, so a dynamic table draws from {DYNAMIC_ROWS:,} ids")
        if self.calibrates:
            if self.data is None:
                show_note("there is no --data, so this calibrates on generated data")
            return
        if self.cluster is None:
            show_note("there is no --cluster, so this is for the default machines")
        elif replace(cluster, workers=DEFAULT_CLUSTER.workers) == DEFAULT_CLUSTER:
            show_note(f"{self.cluster} gives no speeds or sizes, so they are the default machines'")
        if program.modules:
            show_note("what a `module` computes is left out of the dense time; use --calibrate")


def _measured(probe: Probe) -> str:
    link = f", over a link of {probe.link_gb_s:.3g} GB/s" if probe.link_gb_s else ""
    return (
        f"measured {probe.timings[0].step_ms:,.1f} ms a step on {count(probe.ranks, 'rank')}{link}"
    )
