"""A trained program as a function from tensors to tensors, which `torch.export` can trace."""

import builtins
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import cast

from torch import Tensor, nn

from nestc_runtime.export.graph_inputs import GraphInputs, Require, lengths_of, samples_in
from nestc_runtime.export.model import WholeModel
from nestc_runtime.sequences.queries import Search, best_ids


class TensorGraph(nn.Module):
    """A list, going in or coming out, is two tensors: `NAME` and `NAME.lengths`."""

    def __init__(self, model: WholeModel, require: Require) -> None:
        super().__init__()
        self.model, self._require = model, require

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with _symbolic_len():
            return self._outputs(batch)

    def _outputs(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        model = self.model
        inputs = GraphInputs(model.spec, batch, self._require)
        outputs = model.dense.outputs(inputs.looked_up(model.table, samples_in(model.spec, batch)))
        results = {}
        for declared in model.spec.outputs:
            name, output = declared.name, outputs[declared.name]
            if top_k := declared.top_k:
                search, problem = cast(Search, output), f"the query of `{name}` is NaN or infinite"
                vectors = self._require(search.vectors, search.vectors.isfinite(), problem)
                table = model.table(top_k.table).whole()
                results[name] = best_ids(search._replace(vectors=vectors), *table, top_k.k)
            elif isinstance(output, Tensor):
                results[name] = output
            else:
                results[name], results[lengths_of(name)] = output
        return results


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python makes an int of what `len` gives, which would fix a traced size at the example's.

    Generated code and users' modules both call it. `torch.export` replaces `min` and `max` so too.
    """
    plain = builtins.len

    def symbolic(sized: Sized, /) -> int:
        return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else plain(sized)

    builtins.len = symbolic
    try:
        yield
    finally:
        builtins.len = plain
