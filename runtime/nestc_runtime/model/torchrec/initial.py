"""Gives a new sharded model the weights that the user's model starts from."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from nestc_runtime.dense.seeds import seeded
from nestc_runtime.distributed.network import Network
from nestc_runtime.model.sharded import ShardedModel
from nestc_runtime.model.torchrec.tables import EmbeddingTable

_FLOATS_AT_ONCE = 2**22


@torch.no_grad()
def start_from(model: ShardedModel, tables: Iterable[EmbeddingTable]) -> None:
    """A collective. Where the ranks' models differ, rank 0's counts, as under DDP."""
    network, own = model.network, {table.name: table for table in model.shard.tables}
    for table in tables:
        for ids, rows in _pieces(table, model.seed):
            agreed = rows if table.weight.is_meta else _of_rank_0(rows, network)
            model.shard.restore(own[table.name], ids, {"weight": agreed})
    graph = model.dense.graph
    for tensor in (*graph.parameters(), *graph.buffers()):
        tensor.copy_(_of_rank_0(tensor, network))


def _pieces(table: EmbeddingTable, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids and their rows, unless the program's `init` has made those already."""
    (count, dim), fill = table.weight.shape, table.config.init_fn
    if table.weight.is_meta and (fill is None or _is_default(table)):
        return
    at_once = max(_FLOATS_AT_ONCE // dim, 1)
    for first in range(0, count, at_once):
        rows = table.weight[first : first + at_once]
        if rows.is_meta:
            rows = torch.empty_like(rows, device="cpu")
            with seeded(seed, f"{table.name} {first}"):
                fill(rows)
        yield torch.arange(first, first + len(rows)), rows.cpu()


def _is_default(table: EmbeddingTable) -> bool:
    """Whether its `init_fn` is the one that TorchRec makes of `weight_init_min` and `_max`."""
    fill = table.config.init_fn
    is_uniform = isinstance(fill, partial) and fill.func is nn.init.uniform_
    return is_uniform and fill.keywords == dict(zip("ab", table.init_range, strict=True))


def _of_rank_0(tensor: Tensor, network: Network) -> Tensor:
    """It crosses the network only if some rank's differs."""
    if network.size == 1:
        return tensor
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    checksums = network.all_gather_stacked(torch.tensor(zlib.crc32(content.numpy().data)))
    if len(checksums.unique()) == 1:
        return tensor
    first = network.all_gather(content if network.rank == 0 else content[:0])[0]
    return first.view(tensor.dtype).view(tensor.shape)
