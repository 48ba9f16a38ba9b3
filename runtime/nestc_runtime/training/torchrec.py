"""The trainer that `nestc.from_torchrec` gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nestc_runtime.batches.nested import leaves_of, map_leaves
from nestc_runtime.devices import Device, open_device
from nestc_runtime.devices.base import KernelSet
from nestc_runtime.distributed.agreement import require_same
from nestc_runtime.distributed.groups import job_size
from nestc_runtime.errors import ModuleError, StateError
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.model.torchrec.copying import Original
from nestc_runtime.model.torchrec.exactness import refuse_known_layers
from nestc_runtime.model.torchrec.graph import RESULTS, TorchRecGraph
from nestc_runtime.model.torchrec.initial import start_from
from nestc_runtime.model.torchrec.inputs import FeatureReader
from nestc_runtime.model.torchrec.stand_ins import without_tables
from nestc_runtime.model.torchrec.tables import Embeddings
from nestc_runtime.training.stages.values import PartResult
from nestc_runtime.training.trainer import Step, Trainer


class Planner(Protocol):
    """The compiler's part. Each method gives a package, as `nestc.compile` does."""

    @property
    def text(self) -> str: ...

    def first(self, ranks: int, is_cpu: bool) -> Any: ...

    def refitted(
        self, ranks: int, is_cpu: bool, samples: int, pooling_factor: float, shards: Any
    ) -> Any: ...


class TorchRecTrainer(Trainer):
    """Takes the batches of the model's own loader, and gives its weights their own names."""

    def __init__(
        self,
        model: nn.Module,
        embeddings: Embeddings,
        planner: Planner,
        count: Callable[[Any], object] | None,
        exact: bool,
        seed: int = 0,
        device: str | Device = "auto",
        *,
        group: ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        if exact:
            refuse_known_layers(model)
        template = without_tables(model, embeddings, seed)
        self._graph = partial(TorchRecGraph, template, Original(model), embeddings.inputs)
        self._read = FeatureReader(embeddings, count)
        self._keys = {f"{table.name}.weight": table.keys for table in embeddings.tables}
        opened = device if isinstance(device, Device) else open_device(str(device), seed)
        ranks = job_size() if group is None else group.size()
        self._planner, self._compiled = planner, planner.first(ranks, opened.location.type == "cpu")
        super().__init__(seed, opened, group=group, **options)
        self._is_fitted = ranks == 1 or bool(self._model.package.plan.staleness)
        shapes = {name: list(x.shape) for name, x in self._model.dense.state_dict().items()}
        require_same(self._model.network, {"number of weights": len(shapes)} | _by_weight(shapes))
        with self._model.changing("its first weights were half loaded"):
            start_from(self._model, embeddings.tables)

    def _load_package(self, kernels: KernelSet) -> LoadedPackage:
        package, graph = LoadedPackage.of(self._compiled, kernels), self._graph
        return replace(package, dense=lambda _: graph(package.spec), fused=None, read=self._read)

    @property
    def program(self) -> str:
        """The text of the program that was made of the model."""
        return self._planner.text

    @property
    def plan(self) -> str:
        """The text of the plan that the next step follows."""
        return str(self._compiled.plan)

    @property
    def proof(self) -> Any:
        """That plan's proof, which prints as `nestc prove` does."""
        return self._compiled.proof

    def train(self, batches: Iterable[Any], *, restart: bool | None = None) -> Iterator[Step]:
        for step in super().train(batches, restart=restart):
            if not self._is_fitted and step.samples and self._pipeline.recorder is None:
                self._fit_plan(step.samples)
            yield step

    def _fit_plan(self, samples: int) -> None:
        """A collective. Plans again for the batches as they have turned out, but moves no row."""
        self._is_fitted, model = True, self._pipeline.drain()
        with model.device.blocking():
            ids, lists = model.network.all_gather_stacked(self._read.seen).sum(0).tolist()
        before, is_cpu = model.package.spec.groups, model.device.location.type == "cpu"
        shards = {table.name: group.shard for group in before for table in group.tables}
        pooling_factor = max(ids, 1) / max(lists, 1)
        compiled = self._planner.refitted(self.world_size, is_cpu, samples, pooling_factor, shards)
        package = LoadedPackage.of(compiled, "host")
        if _layout(package) == _layout(model.package):
            self._compiled = compiled
            self._pipeline.follow(package.plan)
            model.change_sends([group.send for group in package.spec.groups])
            self.spec = replace(self.spec, groups=package.spec.groups)

    def evaluate(self, batches: Iterable[Any], *, restart: bool | None = None) -> dict[str, float]:
        """The mean `loss` over all ranks' batches, with the model in `eval` mode."""
        return super().evaluate(batches, restart=restart)

    def predict(self, batches: Iterable[Any], *, restart: bool | None = None) -> Iterator[Any]:
        """What `forward` returns in `eval` mode, for each of this rank's batches.

        A batch with no samples gives None. Every rank must finish the iterator.
        """
        for totals in self._pipeline.results("predict", batches, restart):
            if totals.routed.prefetched.local.has_batch:
                yield _joined(totals.results) if totals.results else None

    def state_dict(self) -> dict[str, Tensor]:
        weights = super().state_dict().items()
        return {key: value for name, value in weights for key in self._keys.get(name, [name])}

    def optimizer_state(self) -> dict[str, Tensor]:
        state = {}
        for name, value in super().optimizer_state().items():
            weight, _, part = name.rpartition(".")
            state[f"{self._keys.get(weight, [weight])[0]}.{part}"] = value
        return state

    def load_state_dict(self, weights: Mapping[str, Tensor], strict: bool = True) -> None:
        names = {key: name for name, keys in self._keys.items() for key in keys}
        for key in (keys[0] for keys in self._keys.values() if not weights.keys() & keys):
            if strict:
                raise StateError(f"the weights lack `{key}`; pass strict=False to load only some")
        super().load_state_dict({names.get(key, key): x for key, x in weights.items()}, strict)


def _layout(package: LoadedPackage) -> object:
    """All that says where the rows lie."""
    return package.plan.tables, [replace(group, send="rows") for group in package.spec.groups]


def _by_weight(shapes: Mapping[str, list[int]]) -> dict[str, object]:
    return {f"shape of `{name}`": x for name, x in shapes.items() if not name.endswith("_state")}


def _joined(parts: Sequence[PartResult]) -> object:
    """Joins each tensor with a row for each sample, and takes the mean of each scalar."""
    results: list[Any] = [part.values[RESULTS] for part in parts]
    order = torch.cat([part.samples for part in parts]).argsort()
    columns = zip(*(leaves_of(result) for result, _ in results), strict=True)
    terms = torch.tensor([count for _, count in results])

    def joined(path: str, first: object) -> object:
        pieces = next(columns)
        if (len(parts) == 1 and order.equal(order.sort().values)) or not isinstance(first, Tensor):
            return first
        if first.ndim == 0 and first.is_floating_point():
            return (torch.stack(pieces) * terms)[terms > 0].sum() / terms.sum()
        if [x.shape[:1] for x in pieces] != [part.samples.shape for part in parts]:
            raise ModuleError(
                f"`predict` cannot join the micro-batches' `{path}`, which is neither a float "
                "scalar nor a tensor with a row for each sample\n"
                "help: pad it by sample, or set `micro_batches` to 1"
            )
        return torch.cat(pieces)[order]

    return map_leaves(joined, results[0][0], "result")
