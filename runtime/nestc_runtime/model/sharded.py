"""The model as one rank holds it: its shard of the tables, and a replica of the dense part."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.columns import Columns
from nestc_runtime.batches.snapshots import snapshot
from nestc_runtime.core.indexing.host import HOST
from nestc_runtime.core.tensors import map_tensors
from nestc_runtime.dense.graph import run_pass
from nestc_runtime.dense.module_options import with_module_groups
from nestc_runtime.dense.profiling import naming_statements
from nestc_runtime.dense.whole_batch import looked_up
from nestc_runtime.devices import Device
from nestc_runtime.distributed.groups import finishes_in_grace, is_unwinding, never_free
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import StepError
from nestc_runtime.model.dense import DenseModel
from nestc_runtime.model.optimizer import MakeOptimizer
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.ranking import with_top_k
from nestc_runtime.model.warm_up import warm_up, warm_up_attention, warm_up_fused, warm_up_picks
from nestc_runtime.spec import Spec
from nestc_runtime.tables.memory import with_room
from nestc_runtime.tables.placement import Placement
from nestc_runtime.tables.shard import Shard


class ShardedModel:
    """Weights, optimizer state, the step count and the seed. It knows nothing of any plan.

    Checkpoints, exports, metrics and servers need only this. A `Pipeline` trains it.
    """

    def __init__(
        self,
        package: LoadedPackage,
        device: Device,
        network: Network,
        seed: int,
        dense_optimizer: MakeOptimizer | None = None,
    ) -> None:
        self.spec = _with_stores(package, network, device)
        self.package, self.device, self.network = package, device, network
        self._make_optimizer = dense_optimizer
        self.dense = self._dense_model(seed)
        self.spec = with_module_groups(self.spec, self.dense.graph)
        spec, placement = self.spec, Placement(self.spec, network.size, network.rank)
        network.divide(len(placement.copy_ranks))
        with device.blocking():
            self.shard = Shard(
                spec.groups,
                package.host_kernels,
                placement,
                network.rank,
                seed,
                device.location,
                package.plan.staleness,
            )
            self.kernels = device.bind(package.kernels)
            if device.kernels == "triton":
                warm_up(spec.groups, self.kernels, device.location)
                warm_up_fused(package.fused, device.location)
                warm_up_picks(package.picks, device.location)
                warm_up_attention(package.attention, device.location)
                warm_up_attention(package.training_attention(device.location), device.location)
        self._process = os.getpid()
        self.edits = 0
        """How often anything but a step has changed the weights."""
        self.is_resumed = False
        """Whether the last step came from a checkpoint."""
        self.unusable: str | None = None
        """Why the weights can no longer be trusted, if they cannot."""

    @property
    def steps(self) -> int:
        """How many steps the weights hold."""
        return self.shard.steps

    @property
    def seed(self) -> int:
        return self.shard.seed

    def run(self, name: str, batch: object) -> Mapping[str, Any]:
        """Computes the pass of that name on one batch, with no pipeline and no gradient.

        It is a collective, and gives its results on the host. Each rank's batch must have samples.
        """
        spec, needs = self.spec, self.spec.passes[name]
        columns = checked(snapshot(batch, {each.name for each in spec.inputs}), spec, needs)
        return self.compute(name, columns)

    def compute(self, name: str, columns: Columns, *more: object) -> Mapping[str, Any]:
        """The same for a checked batch. `more` are the pass's further arguments, such as pasts."""
        self.require_usable()
        needs = self.spec.passes[name]
        if self.dense.graph.training:
            self.dense.graph.eval()
        with self.device.blocking(), torch.no_grad():
            location, attention = self.device.location, self.package.attention
            inputs = looked_up(columns, needs, self.lookup, location, attention)
            with naming_statements(self.dense.graph):
                results: Mapping[str, Any] = run_pass(self.dense.graph, name, inputs, *more)
            results = map_tensors(Tensor.cpu, results)
        outputs = () if name in ("train", "evaluate") else self.spec.outputs
        return with_top_k(results, outputs, self.shard, self.network) if outputs else results

    def lookup(self, table: str, ids: Tensor) -> Tensor:
        """The float32 rows of these ids, which may lie on any rank. It is a collective."""
        placement, network = self.shard.placement, self.network
        group = placement.group_of[table]
        owners, rows = placement.locate(group, placement.keys(table, ids))
        if network.size == 1:
            return self.shard.weights_of(group, rows.numpy()).float()
        order, starts = HOST.counting_sort(owners, network.size)
        asking, ones = starts.diff().numpy(), np.ones(network.size, np.int64)
        asked = network.exchanged(asking, ones, ones)
        own = self.shard.weights_of(group, network.exchanged(rows[order].numpy(), asking, asked))
        arrived = torch.from_numpy(network.exchanged(own.float().numpy(), asked, asking))
        return arrived[order.argsort()]

    def change_sends(self, sends: Sequence[Literal["rows", "sums"]]) -> None:
        """Sets what each group's owners send, while no step is in flight. No row moves."""
        pairs = zip(self.spec.groups, sends, strict=True)
        self.spec = replace(self.spec, groups=tuple(replace(x, send=send) for x, send in pairs))
        self.shard.placement.groups = self.spec.groups

    def resume(self, steps: int, seed: int) -> None:
        """Continues as the run with that seed would after that many steps, given its weights."""
        if seed != self.seed:
            self.dense = self._dense_model(seed)
        self.shard.steps, self.shard.seed = steps, seed
        self.is_resumed = steps > 0

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the threads and the connections."""
        return os.getpid() != self._process

    def require_usable(self) -> None:
        if self.is_inherited:
            raise StepError("this trainer cannot be used in a forked process")
        if self.unusable is not None:
            raise StepError(f"this trainer cannot be used: {self.unusable}")

    @contextmanager
    def changing(self, half_done: str) -> Iterator[None]:
        """If the change fails, the model is neither the old nor the new, and may not be used."""
        self.edits += 1
        try:
            with self.device.blocking():
                yield
        except BaseException:
            self.unusable = half_done
            raise

    def close(self) -> None:
        """Releases the streams, the tables and the process group."""
        self.unusable = self.unusable or "it is closed"
        if self.is_inherited:
            never_free(self)
        elif is_unwinding():  # a stream may be waiting for a rank that will never come
            streams_ended = finishes_in_grace(self.device.close)
            self.network.close()
            if streams_ended:
                self.shard.close()
        else:
            self.device.close()
            self.shard.close()
            self.network.close()

    def _dense_model(self, seed: int) -> DenseModel:
        graph = self.package.dense(seed)  # on the host, whose random numbers define it
        with self.device.blocking():
            return DenseModel(graph, self.spec, self.device, self._make_optimizer)


def _with_stores(package: LoadedPackage, network: Network, device: Device) -> Spec:
    """A collective: the package's spec, with each table's place decided for the ranks at hand."""
    groups, rows = (
        package.spec.groups,
        Placement(package.spec, network.size, network.rank).group_rows,
    )
    if not package.plan.tables.resident:
        groups = tuple(replace(x, store="memory") if x.store == "auto" else x for x in groups)
    return replace(package.spec, groups=with_room(groups, rows, network, device.location))
