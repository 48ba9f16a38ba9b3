"""The dense graph that calls a user's TorchRec model, in place of a generated one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from nestc_runtime.batches.nested import NestedBatch
from nestc_runtime.dense.graph import DenseGraph, MicroBatch
from nestc_runtime.dense.module_options import allow_inexact, is_exact
from nestc_runtime.errors import BatchError, ModuleError
from nestc_runtime.fused.interaction import use_host_interactions
from nestc_runtime.fused.linear import use_host_products
from nestc_runtime.model.torchrec.exactness import FetchedBatch, Rows, require_exact
from nestc_runtime.model.torchrec.stand_ins import Fetched, StandIn
from nestc_runtime.spec import Pass, Spec

RESULTS = "terms"  # the program's name for what the model gives


class TorchRecGraph(DenseGraph):
    """Its weights have the names that they have in the model."""

    layer_names: ClassVar[Mapping[str, str]] = {"model": ""}

    def __init__(self, template: nn.Module, inputs: Mapping[str, str], spec: Spec) -> None:
        """`template` is the model `without_tables`, and `inputs` are the features' names."""
        super().__init__()
        self.model = copy.deepcopy(template)
        if spec.given_up:
            allow_inexact(self.model)
        self._spec = spec
        self._feature_of = {name: feature for feature, name in inputs.items()}
        self._stand_ins = [part for part in self.model.modules() if isinstance(part, StandIn)]
        self._in_eval_mode = [part for part in self.model.modules() if not part.training]
        if not spec.compile:
            use_host_products(self.model)
            use_host_interactions(self.model)

    def train(self, mode: bool = True) -> Self:
        """A layer that the user has put in `eval` mode, such as a frozen batch norm, stays so."""
        super().train(mode)
        for part in self._in_eval_mode:
            part.training = False
        return self

    def losses(self, batch: MicroBatch) -> Sequence[Tensor]:
        fetched = self._fetched(batch, self._spec.train)
        if is_exact(self.model):
            require_exact(self.model, fetched, self._total)
        return [self._total(fetched)]

    def metrics(self, batch: MicroBatch) -> Mapping[str, tuple[Tensor, ...]]:
        fetched = self._fetched(batch, self._spec.evaluate)
        terms = batch.places.new_full((1, 1), fetched.batch.terms, dtype=torch.float32)
        mean = self._total(fetched) / terms.clamp(min=1)
        return {"loss": cast(tuple[Tensor, ...], (mean, None, terms))}

    def outputs(self, batch: MicroBatch) -> Mapping[str, Any]:
        fetched = self._fetched(batch, self._spec.predict)
        return {RESULTS: (self._call(fetched), fetched.batch.terms)}

    def _fetched(self, batch: MicroBatch, needs: Pass) -> FetchedBatch:
        rows = {
            Rows(lookup.table, self._feature_of[lookup.ids.input], lookup.pooled): values
            for lookup, values in zip(needs.lookups, batch.lookups, strict=True)
        }
        return FetchedBatch(cast(NestedBatch, batch.nested), rows, batch.places.device)

    def _total(self, fetched: FetchedBatch) -> Tensor:
        """The sum of the loss's terms. The mean of none is not a number, so it is not asked for."""
        if not fetched.batch.terms:
            return torch.zeros((), device=fetched.device)
        loss = _loss_in(self._call(fetched))
        is_trained = any(rows.requires_grad for rows in fetched.rows.values())
        if is_trained and torch.is_grad_enabled() and not loss.requires_grad:
            raise ModuleError("the model's loss has no gradient; return it without `detach`")
        return loss.float().reshape(()) * fetched.batch.terms

    def _call(self, fetched: FetchedBatch) -> object:
        nested, device = fetched.batch, fetched.device
        batch, given = nested.build(lambda x: x.to(device, non_blocking=True, copy=True))
        for stand_in in self._stand_ins:
            layer, own = stand_in.layer, {}
            for feature in (feature for feature in layer.features if feature in given):
                lists, key = nested.features[feature][0]
                rows = fetched.rows[Rows(layer.table, feature, layer.is_summed)]
                ids = lists.values[lists.spans[key]]
                own[feature] = Fetched(rows, ids, lists.starts[key], given[feature])
            stand_in.fetched = own
        try:
            return self.model(batch)
        except KeyError as error:
            if error.args and error.args[0] in set(self._feature_of.values()) - set(given):
                raise BatchError(f"the batch has no feature `{error.args[0]}`") from error
            raise


def _loss_in(result: object) -> Tensor:
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss
    found = "None" if loss is None else f"a value of type {type(loss).__name__}"
    if isinstance(loss, Tensor):
        found = f"a {str(loss.dtype).removeprefix('torch.')} tensor of shape {list(loss.shape)}"
    raise ModuleError(
        f"the model returns no loss: `forward` gave {found}\n"
        "help: return the batch's mean loss as a scalar tensor, alone or first in a tuple, as "
        "TorchRec's `DLRMTrain` does"
    )
