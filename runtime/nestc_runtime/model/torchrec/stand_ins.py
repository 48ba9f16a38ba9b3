"""A copy of the model without its tables. Its collections run as ever, on rows already fetched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from nestc_runtime.core.internals import version_of
from nestc_runtime.dense.lists import Lengths, Lists
from nestc_runtime.dense.seeds import seeded
from nestc_runtime.errors import ModuleError
from nestc_runtime.model.torchrec.copying import copy_of
from nestc_runtime.model.torchrec.tables import CHANGED_IDS, EmbeddingLayer, Embeddings
from nestc_runtime.model.torchrec.whole_table import WholeTable


@dataclass(frozen=True)
class Fetched:
    """What the tables gave for one feature of a micro-batch."""

    rows: Tensor  # [samples, dim] if they are summed, and otherwise [ids, dim]
    ids: Tensor  # on the host, where the model cannot reach them
    starts: Tensor  # [samples + 1], on the host
    given: Tensor  # the same ids in the model's batch

    def answers(self, ids: Tensor, offsets: Tensor | None) -> bool:
        if ids.shape != self.ids.shape:
            return False
        # Comparing values would make the host wait for a device.
        if not ids.is_cpu and ids.data_ptr() == self.given.data_ptr() and not version_of(ids):
            return offsets is None or offsets.shape == self.starts.shape
        same_lists = offsets is None or torch.equal(offsets.cpu().long(), self.starts)
        return same_lists and torch.equal(ids.cpu().long(), self.ids.long())


class StandIn(nn.Module):
    """Takes the place of a collection's `nn.EmbeddingBag` or `nn.Embedding`."""

    def __init__(self, layer: EmbeddingLayer, weight: WholeTable) -> None:
        super().__init__()
        self.layer, self.weight = layer, weight
        self.num_embeddings, self.embedding_dim = weight.shape
        self.fetched: Mapping[str, Fetched] = {}  # by feature, for the pass that is running

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight.move(fn)
        return self

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        """The trainer loads the tables."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        layer, address = self.layer, input.data_ptr()
        nearest = sorted(self.fetched.values(), key=lambda x: x.given.data_ptr() != address)
        found = next((x for x in nearest if x.answers(input, offsets)), None)
        if found is None or (per_sample_weights is not None and layer.is_summed):
            features = " or ".join(f"`{feature}`" for feature in layer.features)
            raise ModuleError(
                f"`{layer.path}` was given ids that are not the batch's {features}: {CHANGED_IDS}"
            )
        if layer.pooling is None or offsets is None:
            return found.rows.clone()  # the model may change it in place
        if layer.is_summed and layer.pooling == "sum":
            return found.rows
        lists, rows = Lists(Lengths(offsets.diff().long(), found.starts.diff())), found.rows
        if not layer.is_summed:
            weighted = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
            rows = lists.sum(weighted.float())
        return rows / lists.divisors if layer.pooling == "mean" else rows


def without_tables(model: nn.Module, embeddings: Embeddings, seed: int) -> nn.Module:
    """The copy shares nothing with the model, and has nothing left on the `meta` device."""
    replaced: dict[int, Any] = {
        id(table.weight): WholeTable.like(table.weight, table.name) for table in embeddings.tables
    }
    for layer in embeddings.layers:
        original = model.get_submodule(layer.path)
        replaced[id(original)] = StandIn(layer, replaced[id(original.weight)])
    # What a forward pass has left in an attribute is part of autograd's graph, and has no copy.
    kept = (x for part in model.modules() for x in vars(part).values() if isinstance(x, Tensor))
    replaced |= {id(x): x.detach().clone() for x in kept if not x.is_leaf}
    try:
        copied = copy_of(model, replaced)
    except Exception as error:
        raise ModuleError(
            f"the model cannot be copied ({type(error).__name__}: {error})\n"
            "help: nestc trains a copy, so `copy.deepcopy` must work on all but the tables"
        ) from error
    for path, part in copied.named_modules():
        _materialize(path, part, seed)
    copied.zero_grad()
    return copied


def _materialize(path: str, part: nn.Module, seed: int) -> None:
    """As DistributedModelParallel does, by the layer's `reset_parameters`."""
    own = (*part.parameters(recurse=False), *part.buffers(recurse=False))
    if not any(tensor.is_meta for tensor in own):
        return
    if not callable(reset := getattr(part, "reset_parameters", None)):
        raise ModuleError(
            f"`{path or type(part).__name__}` is on the meta device, and has no "
            "`reset_parameters`\nhelp: build only the collections on `meta`"
        )
    with seeded(seed, path):
        part.to_empty(device="cpu", recurse=False)
        reset()
