"""The dense graph that calls a user's TorchRec model, in place of a generated one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from nestc_runtime.batches.nested import NestedBatch
from nestc_runtime.dense.graph import DenseGraph, MicroBatch
from nestc_runtime.dense.module_options import allow_inexact, is_exact
from nestc_runtime.dense.modules import tested
from nestc_runtime.errors import BatchError, ModuleError, NestError
from nestc_runtime.fused.interaction import use_host_interactions
from nestc_runtime.fused.linear import use_host_products
from nestc_runtime.model.torchrec.copying import Original, checked_call, copy_of
from nestc_runtime.model.torchrec.exactness import FetchedBatch, Rows, require_exact
from nestc_runtime.model.torchrec.stand_ins import Fetched, StandIn
from nestc_runtime.model.torchrec.whole_table import WholeTable
from nestc_runtime.spec import Pass, Spec

RESULTS = "model"  # the program's name for what the model gives


class TorchRecGraph(DenseGraph):
    """Its weights have the names that they have in the model."""

    layer_names: ClassVar[Mapping[str, str]] = {"model": ""}

    def __init__(
        self, template: nn.Module, original: Original, inputs: Mapping[str, str], spec: Spec
    ) -> None:
        """`template` is the model `without_tables`, and `inputs` are the features' names."""
        super().__init__()
        self.model = copy_of(template, {})
        self.register_state_dict_post_hook(_drop_tables)  # type: ignore[no-untyped-call]
        if spec.given_up:
            allow_inexact(self.model)
        self._spec, self._original = spec, original
        self._checked_modes: set[bool] = (
            set()
        )  # the values of `training` that it has been called in
        self._feature_of = {name: feature for feature, name in inputs.items()}
        self._stand_ins = [part for part in self.model.modules() if isinstance(part, StandIn)]
        self._in_eval_mode = [part for part in self.model.modules() if not part.training]
        if not spec.compile:
            use_host_products(self.model)
            use_host_interactions(self.model)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """The dense ones. Only the model itself sees its tables among them."""
        named = super().named_parameters(*args, **kwargs)
        return ((name, x) for name, x in named if not isinstance(x, WholeTable))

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
        total = self._total(fetched)
        if fetched.batch.terms and self.model not in tested:
            tested.add(self.model)  # one that is not exact has had its checks in that very pass
        return [total]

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
            return self._forward(batch, fetched)
        except NestError:
            raise
        except Exception as error:
            missing = [feature for feature in self._feature_of.values() if feature not in given]
            if isinstance(error, KeyError) and error.args and error.args[0] in missing:
                raise BatchError(f"the batch has no feature `{error.args[0]}`") from error
            error.add_note(_called_on(nested.samples))
            raise

    def _forward(self, batch: object, fetched: FetchedBatch) -> object:
        """It is checked at the first call in each mode, and whenever the model is due for tests."""
        if self.training in self._checked_modes and (not self.training or self.model in tested):
            return self.model(batch)
        result = checked_call(self.model, batch, list(fetched.rows.values()), self._original)
        self._checked_modes.add(self.training)
        return result


def _drop_tables(graph: nn.Module, state: dict[str, object], *_: object) -> None:
    for name in [name for name, x in state.items() if isinstance(x, WholeTable)]:
        del state[name]


def _called_on(samples: int) -> str:
    if samples == 1:
        return (
            "nestc called the model on a micro-batch of 1 sample, which is all of this rank's "
            "batch. Write `squeeze(-1)` for `squeeze()`; for batch norm, drop such a batch in the "
            "loader, as `drop_last=True` does"
        )
    return (
        f"nestc called the model on a micro-batch of {samples} samples. If the model assumes a "
        "batch size, take it from the batch instead"
    )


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
