"""Ids that a program makes from its inputs. They are looked up and routed as an input's are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nestc_runtime.batches.columns import Columns
from nestc_runtime.core.hashing import bucket, mix
from nestc_runtime.core.indexing.backend import IndexBackend, index_kernel
from nestc_runtime.core.jagged import Jagged, cumulative
from nestc_runtime.spec import Derived, Ids, Target


def with_derived(columns: Columns, wanted: Sequence[Derived]) -> Columns:
    for derived in wanted:
        if derived.tokens:
            starts = cumulative(columns.lengths(derived.tokens))
        else:
            starts = torch.arange(columns.samples + 1)
        sources = [_source(columns, ids, derived, starts) for ids in derived.sources]
        ids = DERIVATIONS[derived.call.name](sources, columns.backend, **derived.call.options)
        columns = replace(columns, lists={**columns.lists, derived.name: Jagged(ids, starts)})
    return columns


def _source(columns: Columns, ids: Ids, derived: Derived, starts: Tensor) -> Tensor:
    """A value for each derived id: floats on the host, or ids where the back end works."""
    if ids.input in columns.floats:
        return torch.from_numpy(columns.floats[ids.input]).flatten()
    if derived.floats:
        return columns.target(Target(ids, floats=True)).flatten().cpu()
    values, backend = columns.classes(ids), columns.backend
    if ids not in derived.repeated:
        return values
    samples = backend.segment_ids(backend.upload([starts])[0], int(starts[-1]))
    return values.index_select(0, samples)


def _bucketize(sources: Sequence[Tensor], backend: IndexBackend, bounds: Sequence[float]) -> Tensor:
    values = sources[0].contiguous()
    edges = torch.tensor(bounds, dtype=values.dtype)
    if values.is_floating_point():
        return backend.upload([torch.searchsorted(edges, values, right=True)])[0]
    return torch.searchsorted(backend.upload([edges])[0], values, right=True)


def _hash_cross(sources: Sequence[Tensor], backend: IndexBackend, n: int) -> Tensor:
    """Its values are part of the checkpoint format."""
    keys = sources[0].clone(memory_format=torch.contiguous_format)
    for ids in sources[1:]:
        backend.run(_fold_in, len(keys), ids.contiguous(), keys)
    backend.run(_to_buckets, len(keys), n, keys)
    return keys


@index_kernel
def _fold_in(i: Tensor, ids: Tensor, keys: Tensor) -> None:
    keys[i] = mix(keys[i]) ^ ids[i]


@index_kernel
def _to_buckets(i: Tensor, n: int, keys: Tensor) -> None:
    keys[i] = bucket(keys[i], n)


DERIVATIONS: Mapping[str, Callable[..., Tensor]] = {
    "bucketize": _bucketize,
    "hash_cross": _hash_cross,
}
