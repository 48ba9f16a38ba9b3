"""The contract between the runtime and a generated dense graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from nestc_runtime.dense.attention_kernels import KernelsByShape
from nestc_runtime.dense.lists import Lengths
from nestc_runtime.dense.pick_kernels import KernelsByWidth

Output = Tensor | tuple[Tensor, Tensor]
"""`[samples, width]`, or `(values [tokens, width], lengths [samples])`."""

_METHODS = {"train": "losses", "evaluate": "metrics", "predict": "outputs"}


@dataclass(frozen=True)
class MicroBatch:
    """At least one sample, with its rows looked up. It holds only what its pass needs."""

    floats: Mapping[str, Tensor]  # [samples, width], by input
    lengths: Mapping[str, Lengths]  # [samples], by `ids` input, before any token is dropped
    lookups: Sequence[Tensor]  # [samples or tokens, dim], in the order of `Pass.lookups`
    targets: Sequence[Tensor]  # [samples or tokens], in the order of `Pass.targets`
    places: Tensor  # [samples]: each one's place in the global batch, in no fixed order
    step: int
    statistics: Mapping[nn.Module, Tensor]  # in training, where each `Statistical` layer adds
    attention: KernelsByShape = field(default_factory=dict)  # the device's, if it has any
    host_places: Tensor | None = None  # in training, the host's copy of `places`
    picks: KernelsByWidth = field(default_factory=dict)  # the device's kernels, as `attention`
    nested: object = None  # under `from_torchrec`, these samples in the loader's own form


class Statistical(nn.Module, ABC):
    """A layer with running statistics, which must change once a step however it is split."""

    statistics_size: int

    @abstractmethod
    def commit(self, totals: Tensor) -> None:
        """Takes the sum, over all micro-batches and ranks, of what `forward` added."""


class DenseGraph(nn.Module, ABC):
    """The base of a generated `Dense`, whose constructor takes the seed."""

    layer_names: ClassVar[Mapping[str, str]] = {}
    """The program's name for each attribute that Python or torch made us spell otherwise.

    What lies under an attribute whose name is empty keeps its own name.
    """

    @abstractmethod
    def losses(self, batch: MicroBatch) -> Sequence[Tensor]:
        """Each of `Spec.losses`, unweighted, summed over the samples or tokens."""

    @abstractmethod
    def metrics(self, batch: MicroBatch) -> Mapping[str, tuple[Tensor, ...]]:
        """Each metric's arguments, with one entry for each sample or token."""

    @abstractmethod
    def outputs(self, batch: MicroBatch) -> Mapping[str, Output]:
        """What `predict` returns."""

    @staticmethod
    def masks(batch: MicroBatch) -> Sequence[Tensor]:
        """The mask of each loss that has one. Masks read only inputs, so they need no weights."""
        return ()


# These are no methods, since a layer of a generated graph may have any other name.
def public_name(graph: DenseGraph, key: str) -> str:
    """A key of the graph's state dict, as the program spells it."""
    layer, dot, rest = key.partition(".")
    name = graph.layer_names.get(layer, layer)
    return name + dot + rest if name else rest


def run_pass(graph: DenseGraph, name: str, batch: MicroBatch, *more: object) -> Any:
    """Computes one of `Spec.passes`. A further pass is the method of its own name."""
    return getattr(graph, _METHODS.get(name, name))(batch, *more)
