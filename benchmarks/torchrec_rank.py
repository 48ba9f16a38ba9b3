"""One rank of a workload under TorchRec: `python -m benchmarks.torchrec_rank WORKLOAD FORM`.

The models are those of programs/. The forms are `stock` and `unique` (ids de-duplicated before the
lookup) for `sequence`, and `stock` and `pipelined` (TrainPipelineSparseDist) for the other two.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, pairwise

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.streamable import Pipelineable

from benchmarks import timing, workloads

LR = 0.05
FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LR}
FIELDS = [f"c{field}" for field in range(1, 27)]
CPU, META = torch.device("cpu"), torch.device("meta")


def mlp(*widths: int) -> nn.Sequential:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU(True))]
    return nn.Sequential(*layers[:-1])


class Sequence(nn.Module):
    def __init__(self, unique: bool) -> None:
        super().__init__()
        items = torchrec.EmbeddingConfig(1_000_000, 128, "item", feature_names=["ids"])
        self.tables = torchrec.EmbeddingCollection([items], device=META)
        self.tokens, self.logit = mlp(128, 128, 64), mlp(64, 64, 1)
        self.unique = unique

    def forward(self, batch: workloads.Batch) -> tuple[Tensor, None]:
        history, lengths = batch["history"]
        ids = torch.cat([history, batch["candidate"]])
        if self.unique:
            distinct, places = torch.unique(ids, return_inverse=True)
            rows = embedding(places, self.look_up(distinct))
        else:
            rows = self.look_up(ids)
        past, candidates = rows.split([len(history), len(lengths)])
        samples = torch.repeat_interleave(lengths)
        tokens = self.tokens(past * candidates.index_select(0, samples)).relu_()
        means = tokens.new_zeros(len(lengths), 64).index_add_(0, samples, tokens) / lengths[:, None]
        return binary_cross_entropy_with_logits(self.logit(means)[:, 0], batch["label"]), None

    def look_up(self, ids: Tensor) -> Tensor:
        features = torchrec.KeyedJaggedTensor(["ids"], ids, lengths=torch.tensor([len(ids)]))
        return self.tables(features)["ids"].values()


@dataclass
class DlrmBatch(Pipelineable):
    counts: Tensor
    ids: torchrec.KeyedJaggedTensor
    label: Tensor

    @classmethod
    def of(cls, batch: workloads.Batch) -> "DlrmBatch":
        ones = torch.ones(len(batch["label"]), dtype=torch.int64)
        lists = [batch[f] if isinstance(batch[f], tuple) else (batch[f], ones) for f in FIELDS]
        values, lengths = map(torch.cat, zip(*lists, strict=True))
        ids = torchrec.KeyedJaggedTensor(FIELDS, values, lengths=lengths)
        return cls(batch["counts"], ids, batch["label"])

    def to(self, device: torch.device, non_blocking: bool) -> "DlrmBatch":
        if device == CPU:
            return self
        return DlrmBatch(*(x.to(device, non_blocking=non_blocking) for x in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for value in vars(self).values():
            value.record_stream(stream)


class Dlrm(nn.Module):
    def __init__(self, rows: int = 100_000) -> None:
        super().__init__()
        tables = [torchrec.EmbeddingBagConfig(rows, 64, f, feature_names=[f]) for f in FIELDS]
        self.tables = torchrec.EmbeddingBagCollection(tables, device=META)
        self.bottom, self.logit = mlp(13, 512, 256, 64), mlp(64 + 27 * 26 // 2, 512, 256, 1)
        first, second = torch.triu_indices(27, 27, 1)
        self.pairs = first * 27 + second

    def forward(self, batch: DlrmBatch) -> tuple[Tensor, Tensor]:
        pooled = self.tables(batch.ids)
        bottom = self.bottom(batch.counts).relu_()
        vectors = torch.cat([bottom, pooled.values()], dim=1).view(-1, 27, 64)
        pairs = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logit = self.logit(torch.cat([bottom, pairs], dim=1))[:, 0]
        loss = binary_cross_entropy_with_logits(logit, batch.label)
        return loss, loss.detach()


def sharded(model: nn.Module, path: str = "tables") -> DistributedModelParallel:
    if isinstance(model, Sequence):
        sharder = EmbeddingCollectionSharder(fused_params=FUSED)
        tables = {"item": sharding_plan.row_wise(compute_kernel="fused")}
    else:
        sharder = EmbeddingBagCollectionSharder(fused_params=FUSED)
        tables = {
            name: sharding_plan.table_wise(n % 2, compute_kernel="fused")
            for n, name in enumerate(FIELDS)
        }
    plan = sharding_plan.construct_module_sharding_plan(
        model.get_submodule(path), tables, sharder, local_size=1, world_size=2, device_type="cpu"
    )
    return DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan({path: plan}), sharders=[sharder]
    )


def training(workload: str, form: str) -> Callable[[], Iterator[None]]:
    """Builds the model once. Each call of the result trains it on the same batches."""
    count = timing.WARM_UP_STEPS + timing.TIMED_STEPS
    batches = workloads.batches(workload, count, dist.get_rank())
    if workload == "sequence":
        model = sharded(Sequence(unique=form == "unique"))
    else:
        model, batches = sharded(Dlrm()), [DlrmBatch.of(batch) for batch in batches]
    return train(model, batches, form)


def train(
    model: DistributedModelParallel, batches: list, form: str
) -> Callable[[], Iterator[None]]:
    dense = [value for name, value in model.named_parameters() if ".embedding" not in name]
    optimizer = torch.optim.SGD(dense, lr=LR)

    def plain() -> Iterator[None]:
        for batch in batches:
            optimizer.zero_grad()
            model(batch)[0].backward()
            optimizer.step()
            yield

    if form != "pipelined":
        return plain
    # One endless run, since a pipeline rewrites its model. So it never runs dry.
    pipeline, source = TrainPipelineSparseDist(model, optimizer, CPU), cycle(batches)
    return lambda: (pipeline.progress(source) for _ in batches)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    timing.report(training(*sys.argv[1:]))
    dist.barrier()
    dist.destroy_process_group()
