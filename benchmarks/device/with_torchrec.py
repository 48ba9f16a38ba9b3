"""The DLRM models under TorchRec on one device: fused tables, and its own pipeline."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from benchmarks.device.plain import RATE
from benchmarks.torchrec_rank import FIELDS, FUSED, Dlrm, DlrmBatch


class Loop:
    def __init__(self, rows: int, device: torch.device, backend: str) -> None:
        if not dist.is_initialized():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        model = Dlrm(rows)
        sharder = EmbeddingBagCollectionSharder(fused_params=FUSED | {"learning_rate": RATE})
        tables = {name: sharding_plan.table_wise(0, compute_kernel="fused") for name in FIELDS}
        plan = sharding_plan.construct_module_sharding_plan(
            model.tables, tables, sharder, local_size=1, world_size=1, device_type=device.type
        )
        for layers in (model.bottom, model.logit):
            layers.to(device)
        model.pairs = model.pairs.to(device)
        sharded = DistributedModelParallel(
            model, device=device, plan=ShardingPlan({"tables": plan}), sharders=[sharder]
        )
        dense = [value for name, value in sharded.named_parameters() if "tables" not in name]
        self._pipeline = TrainPipelineSparseDist(sharded, torch.optim.SGD(dense, RATE), device)

    @staticmethod
    def prepared(batch: dict[str, Any]) -> DlrmBatch:
        """Made anew for each step, since a KeyedJaggedTensor keeps what it has worked out."""
        ids = batch["ids"]
        keyed = torchrec.KeyedJaggedTensor(FIELDS, ids.values(), lengths=ids.lengths())
        return DlrmBatch(batch["counts"], keyed, batch["label"])

    def train(self, batches: Iterable[dict[str, Any]]) -> Iterator[Tensor]:
        source = map(self.prepared, batches)
        while True:
            try:
                yield self._pipeline.progress(source)
            except StopIteration:
                return
