"""Compiles a TorchRec model's program for the job at hand, and again once a batch has been seen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nestc.cli.machines import job_clusters
from nestc.cluster import Cluster, DeviceKind, read_stated
from nestc.importing import CompiledPackage, compile
from nestc_dsl.program import Program, Shard
from nestc_runtime.model.torchrec.tables import LONGEST_LIST

# What a batch is taken to be until there is one. Sums are the safer guess: they cost short lists
# a little, and rows would cost long ones a lot.
_SAMPLES_A_RANK, _POOLING_FACTOR = 1024, 20
# A plan for a slow link loses little on a fast one, so a link that nobody has described is slow.
_CPU_LINK_GB_S = 0.125


@dataclass(frozen=True)
class Planner:
    program: Program
    cluster: Path | Cluster | None
    pooling_factor: float | None

    @property
    def text(self) -> str:
        return self.program.span.source.text

    def first(self, ranks: int, is_cpu: bool) -> CompiledPackage:
        return self.refitted(ranks, is_cpu, _SAMPLES_A_RANK * ranks, _POOLING_FACTOR, {})

    def refitted(
        self,
        ranks: int,
        is_cpu: bool,
        samples: int,
        pooling_factor: float,
        shards: Mapping[str, Shard],
    ) -> CompiledPackage:
        """For global batches like this one, with each of `shards` left where it is."""
        program = self.program
        train = program.train
        if "batch" not in {key.rpartition(".")[2] for key in program.overrides}:
            train = replace(train, batch=samples)
        tables = tuple(replace(x, shard=shards.get(x.name, x.shard)) for x in program.tables)
        fill = (self.pooling_factor or pooling_factor) / LONGEST_LIST
        cluster = replace(self._machines(ranks, "cpu" if is_cpu else "accelerator"), list_fill=fill)
        return compile(replace(program, train=train, tables=tables), cluster=cluster)

    def _machines(self, ranks: int, kind: DeviceKind) -> Cluster:
        if isinstance(self.cluster, Cluster):
            return self.cluster
        cluster = job_clusters(self.cluster, ranks, kind)[kind]
        if kind == "cpu" and "inter_host_gb_s" not in read_stated(self.cluster):
            cluster = replace(cluster, inter_host_gb_s=_CPU_LINK_GB_S)
        per_host = min(cluster.workers_per_host, ranks)
        return replace(cluster, workers=ranks, workers_per_host=per_host)
