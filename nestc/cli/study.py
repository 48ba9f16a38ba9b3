"""What `simulate` and `tune` share: learning about the machines and the data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from nestc.cli.launch import local_ranks, run_job
from nestc.cli.machines import compile_for, job_clusters, kind_of
from nestc.cli.options import DATA_HELP, TextOptions
from nestc.cli.output import count, show_note, show_warning
from nestc.cluster import DEFAULT_CLUSTER, MAX_WORKERS, Cluster, DeviceKind, read_cluster
from nestc_runtime.data.paths import local_files
from nestc_runtime.job.tasks import Probe, Study

if TYPE_CHECKING:
    from nestc.simulator.prediction import Simulator
    from nestc_dsl.program import Program

MOST_MISSED = 0.25  # of its own short run's step, by a calibrated model that can be trusted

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
        cluster = read_cluster(self.cluster)
        return replace(cluster, workers=self.workers or cluster.workers)

    def simulator(self, file: Path, program: "Program") -> "Simulator | None":
        """Returns None on torchrun's other ranks, which only take part in the short run."""
        from nestc.simulator.prediction import Simulator

        clusters = self._clusters()
        cluster = next(iter(clusters.values()))
        self._note_assumptions(program, cluster)
        if self.data is None and not self.calibrates:
            return Simulator(cluster)
        if self.data is not None:
            local_files(self.data, show_note)
        task = Study(
            self.data, -(-program.train.batch // cluster.workers), self.calibrates, **self.text
        )
        probed = _with_every_stage(program)
        packages = compile_for(clusters, probed)
        if not (report := run_job(file, packages, task, local_ranks(self.ranks), self.device)):
            return None
        cluster = clusters.get(kind_of(report["device"]), cluster)
        simulator = Simulator(cluster, report["survey"])
        if not self.calibrates:
            return simulator
        probe: Probe = report["probe"]
        show_note(_measured(probe))
        simulator = simulator.calibrated(probed, probe)
        _warn_of_miss(simulator.predict_probe(probed, probe).step_ms, probe.timings[0].step_ms)
        return simulator if self.cluster else simulator.on_links_of(probe)

    def _clusters(self) -> dict[DeviceKind, Cluster]:
        """With --calibrate and no --cluster, the machines are the ranks and the device that run."""
        if self.cluster or not self.calibrates:
            cluster = self.machines()
            return {cluster.device: cluster}
        ran = job_clusters(None, local_ranks(self.ranks), self.device)
        return {kind: replace(x, workers=self.workers or x.workers) for kind, x in ran.items()}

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


def _with_every_stage(program: "Program") -> "Program":
    """The short run is pipelined where the program allows, so that no kind of work goes untimed."""
    asked = program.schedule
    early_rows = asked.early_rows is not False
    lookahead = 1 if asked.lookahead is None else asked.lookahead
    return replace(program, schedule=replace(asked, lookahead=lookahead, early_rows=early_rows))


def _warn_of_miss(predicted_ms: float, measured_ms: float) -> None:
    if (miss := abs(predicted_ms / measured_ms - 1)) > MOST_MISSED:
        show_warning(
            f"the calibrated model gives {predicted_ms:,.1f} ms for the step that it measured at "
            f"{measured_ms:,.1f} ms, a miss of {miss:.0%}, so its other predictions may be as far "
            "out; other work on these machines is a common cause"
        )


def _measured(probe: Probe) -> str:
    link = f", over a link of {probe.link_gb_s:.3g} GB/s" if probe.link_gb_s else ""
    return (
        f"measured {probe.timings[0].step_ms:,.1f} ms a step on {count(probe.ranks, 'rank')}{link}"
    )
