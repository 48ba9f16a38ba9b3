"""What each technique gains on one workload, and the step over link speeds.

    benchmarks/two-hosts 1gbit python -m benchmarks.techniques [--plot docs/links.svg]

A technique that has no setting is switched off here, by patching it out.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

from torch import Tensor

from benchmarks import shaped, workloads
from nestc.cluster import read_cluster
from nestc.drawing.curves import Spot, curves_svg
from nestc_runtime.core.whole_files import write_text
from nestc_runtime.distributed import groups, network
from nestc_runtime.training.trainer import Batch, Trainer
from tests.support.ranks import build

TABLE_MBIT, PLOT_MBIT = (1000, 500), (250, 500, 1000, 2000, 4000, 16_000)
MACHINES = read_cluster(Path(__file__).parent / "clusters" / "1gbit.toml")


def by_all_to_all(
    self: network.Network,
    send: Tensor,
    sent: Sequence[int],
    receive: Tensor,
    got: Sequence[int],
    among: range | None = None,
) -> None:
    self._group.alltoall_base(receive, send, list(got), list(sent)).wait()


class Variant(NamedTuple):
    settings: Mapping[str, object]
    patch: AbstractContextManager[object] = nullcontext()


PLAIN = {"early_rows": "false"}
UNPIPELINED, CHOSEN = "unpipelined", "the compiler's choice"
VARIANTS = {
    UNPIPELINED: Variant(PLAIN | {"lookahead": 0, "micro_batches": 1}),
    "DBP alone": Variant(PLAIN | {"lookahead": 1, "micro_batches": 1}),
    "FWP alone": Variant(PLAIN | {"lookahead": 0, "micro_batches": 3}),
    "DBP and FWP": Variant(PLAIN | {"lookahead": 1, "micro_batches": 3}),
    CHOSEN: Variant({}),
    "that, with 1 micro-batch": Variant({"micro_batches": 1}),
    "that, with 8 micro-batches": Variant({"micro_batches": 8}),
    "that, with `cluster = keys`": Variant({"cluster": "keys"}),
    "that, without fusion": Variant({"fuse": "false"}),
    "that, with `merge_repeats = false`": Variant({"merge_repeats": "false"}),
    "that, on gloo's own all-to-all": Variant(
        {}, mock.patch.object(network.Network, "exchange", by_all_to_all)
    ),
    "that, with gloo's threads left as they are": Variant(
        {}, mock.patch.object(groups, "_starting_patient_threads", nullcontext)
    ),
}


@contextmanager
def trainer_of(text: str, variant: Variant) -> Iterator[Trainer]:
    package = build(text, machines=MACHINES, **variant.settings)
    with variant.patch, package.Trainer(device="cpu") as trainer:
        yield trainer


def contributions(text: str, batches: Sequence[Batch], rounds: int) -> Iterator[str]:
    times, sizes = defaultdict(list), {}
    for _ in range(rounds):
        for name, variant in VARIANTS.items():
            with trainer_of(text, variant) as trainer:
                before = shaped.bytes_sent()
                times[name].append([shaped.step_ms(trainer, batches, x) for x in TABLE_MBIT])
                sizes[name] = (shaped.bytes_sent() - before) / len(batches) / len(TABLE_MBIT)
    yield f"| schedule | {' | '.join(f'{mbit:,} Mbit/s' for mbit in TABLE_MBIT)} | MB a step |"
    for name, runs in times.items():
        cells = (f"{median(x):.0f} ({min(x):.0f} to {max(x):.0f})" for x in zip(*runs, strict=True))
        yield f"| {name} | {' | '.join(cells)} | {sizes[name] / 1e6:.2f} |"
    with trainer_of(text, VARIANTS[CHOSEN]) as trainer, trainer.trace() as trace:
        list(trainer.train(batches))
    dense = sum(span.cpu for span in trace.timeline.dense_spans(0)) / len(batches)
    wire = " and ".join(f"{8e-3 * sizes[CHOSEN] / mbit:.0f}" for mbit in TABLE_MBIT)
    yield f"dense-only floor {dense:.0f} ms, wire-only floor {wire} ms"


def over_links(text: str, batches: Sequence[Batch], rounds: int) -> dict[str, list[Spot]]:
    times = defaultdict(list)
    for name in (CHOSEN, UNPIPELINED) * rounds:
        with trainer_of(text, VARIANTS[name]) as trainer:
            for mbit in PLOT_MBIT:
                times[name, mbit].append(shaped.step_ms(trainer, batches, mbit))
    curves = defaultdict(list)
    for (name, mbit), ms in times.items():
        curves[name].append(Spot(mbit, median(ms), f"{mbit:,} Mbit/s: {median(ms):.0f} ms"))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="sequence")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="draw the step over link speeds instead")
    options = parser.parse_args()
    shaped.require_two_hosts()
    rank = network.Network.join().rank
    text = (shaped.PROGRAMS / f"{options.workload}.nest").read_text()
    batches = workloads.batches(options.workload, shaped.STEPS, rank)
    if options.plot is None:
        lines = list(contributions(text, batches, options.rounds))
    else:
        curves = over_links(text, batches, options.rounds)
        lines = [f"{name}, {spot.note}" for name, spots in curves.items() for spot in spots]
        if rank == 0:
            picture = curves_svg(options.workload, "ms a step, measured", "Mbit/s", curves)
            write_text(f"{picture}\n", options.plot)
    if rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
