"""Ranks the rows of a sharded table. The queries go to every rank, and the rows stay put.

Every function here is a collective, in which a rank may have no queries.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from nestc_runtime.dense.graph import Output
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import BatchError
from nestc_runtime.sequences.queries import Pieces, Queries, Ranked, Search, best_rows, rows_ahead
from nestc_runtime.spec import Prediction, TopK
from nestc_runtime.tables.shard import Shard


def gather_queries(own: Sequence[Queries], width: int, network: Network) -> Queries:
    vectors, ids = torch.empty(0, width, dtype=torch.float32), torch.empty(0, dtype=torch.int64)
    none = Queries(vectors, ids, ids, ids, vectors, vectors[:, :1], ids)
    return Queries(*_gathered(map(torch.cat, zip(none, *own, strict=True)), network))


def target_places(queries: Queries, table: str, shard: Shard, network: Network) -> Tensor:
    """How many rows come before each target. A dynamic table may lack it; then it is infinite."""
    network.all_reduce(counts := rows_ahead(queries, _pieces(table, shard)))
    ahead, found = counts.unbind()
    return ahead.masked_fill(found == 0, math.inf)


def with_top_k(
    outputs: Mapping[str, Output],
    declared: Iterable[Prediction],
    shard: Shard,
    network: Network,
    rows_before: int = 0,
) -> dict[str, Output]:
    """Takes this rank's outputs from the dense graph, and answers each `top_k`'s queries."""
    found = dict(outputs)
    for output in declared:
        if output.top_k and output.name in outputs:
            own = Search.unpack(outputs[output.name][0], outputs[output.name][1], output.top_k.dim)
            search = Search(*_gathered(own, network))
            require_finite(f"the query of `{output.name}`", search.vectors, rows_before)
            found[output.name] = _top_k(search, len(own.vectors), output.top_k, shard, network)
    return found


def require_finite(subject: str, output: Output, rows_before: int) -> None:
    """Names the first row of the data for which an output is NaN or infinite."""
    values = output if isinstance(output, Tensor) else output[0]
    for place, column in (~values.isfinite()).nonzero()[:1].tolist():
        row = place if isinstance(output, Tensor) else int((output[1].cumsum(0) <= place).sum())
        raise not_finite(subject, float(values[place, column]), rows_before + row)


def not_finite(subject: str, value: float, row: int) -> BatchError:
    return BatchError(
        f"{subject} is {value} for row {row + 1:,} of the data\n"
        "help: look for an input that is outside the range of a `log`, `log1p`, `sqrt` or division"
    )


def _top_k(search: Search, own: int, top_k: TopK, shard: Shard, network: Network) -> Tensor:
    """Each rank finds the best of its rows for all queries, and sends them to the queries' rank."""
    sizes = torch.cat(list(network.all_gather(torch.tensor([own])))).tolist()
    sent = best_rows(search, _pieces(top_k.table, shard), top_k.k)
    scores, ids = received = Ranked.empty(network.size * own, top_k.k)
    for column, into in zip(sent, received, strict=True):
        leaving, arriving = column.view(torch.int64), into.view(torch.int64)  # Ascend lacks float64
        network.exchange(leaving, sizes, arriving, [own] * network.size)
    queries = torch.arange(own).repeat_interleave(top_k.k).repeat(network.size)
    return Ranked.empty(own, top_k.k).merged([(queries, scores.flatten(), ids.flatten())]).ids


def _gathered(columns: Iterable[Tensor], network: Network) -> list[Tensor]:
    return [torch.cat(list(network.all_gather(column))) for column in columns]


def _pieces(name: str, shard: Shard) -> Pieces:
    table = next(table for table in shard.tables if table.name == name)
    return ((ids, columns["weight"]) for ids, columns in shard.dump(table))
