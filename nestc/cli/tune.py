from typing import TYPE_CHECKING

from nestc.cli.options import (
    AsJson,
    ClusterFile,
    Device,
    Header,
    ProgramFile,
    Quote,
    Ranks,
    Settings,
    overrides,
    text_options,
)
from nestc.cli.output import count, show
from nestc.cli.study import Calibrate, Data, Sources, Workers

if TYPE_CHECKING:
    from nestc.tuner import Tuning


def tune(
    file: ProgramFile,
    cluster: ClusterFile = None,
    workers: Workers = None,
    data: Data = None,
    calibrate: Calibrate = False,
    header: Header = None,
    quote: Quote = None,
    ranks: Ranks = None,
    device: Device = "auto",
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Search proved schedules for the fastest, and print its block. What --set gives is kept."""
    from nestc_dsl import load

    sources, fixed = (
        Sources(cluster, workers, data, calibrate, ranks, device, text_options(header, quote)),
        overrides(settings),
    )
    if (simulator := sources.simulator(file, load(file, fixed))) is None:
        return
    from nestc import tuner

    tuning = tuner.tune(lambda choice: load(file, choice), simulator, fixed)
    workers = simulator.cluster.workers
    fields = {
        "schedule": tuning.settings,
        "block": tuning.block,
        "sharding": {name: way._asdict() for name, way in tuning.ways.items()},
        "workers": workers,
        "proved": True,
        **tuning.best.prediction.to_json(),
        "step_ms_before": tuning.before and tuning.before.step_ms,
        "candidates": [{**c.choice, "step_ms": c.prediction.step_ms} for c in tuning.tried],
    }
    show(f"{_comment(tuning, workers)}\n{tuning.block}", fields, as_json)


def _comment(tuning: "Tuning", workers: int) -> str:
    best, before = tuning.best.prediction, tuning.before
    was = f"from {before.step_ms:,.2f} ms" if before else "where it did not fit"
    return (
        f"# The fastest of {count(len(tuning.tried), 'proved schedule')} on "
        f"{count(workers, 'worker')}.\n"
        f"# Simulated: {best.step_ms:,.2f} ms a step, {was}; limited by {best.limit}."
    )
