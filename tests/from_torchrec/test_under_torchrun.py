"""With `exact=False`, a model trains under torchrun as under DDP. This is the script too."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.support import torchrec_models as models
from tests.support.torchrec_models import as_dataclass, samples_of, trainer_of


class Normed(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.bags = models.bags()
        layers = nn.Linear(4 * models.DIM, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout)
        self.head = nn.Sequential(*layers, nn.Linear(16, 1))

    def forward(self, batch):
        logits = self.head(self.bags(batch.sparse_features).values())[:, 0]
        return functional.binary_cross_entropy_with_logits(logits, batch.labels)


def test_dropout_and_batch_norm_train():
    torch.manual_seed(0)
    batch = as_dataclass(samples_of([(32,)])[0][0])
    with trainer_of(Normed(0.2), exact=False) as trainer:
        losses = [float(step.loss) for step in trainer.train([batch] * 40)]
        assert losses[-1] < losses[0] / 2
        assert trainer.evaluate([batch]) == trainer.evaluate([batch])
        assert trainer.state_dict()["head.1.num_batches_tracked"] == 40
        assert "given up" in str(trainer.proof)


def test_batch_norm_equals_ddp_s_with_gradient_accumulation():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launch, "--local-addr=127.0.0.1", "-m", "tests.from_torchrec.test_under_torchrun"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.count("equal") == 2, done.stderr


def under_ddp(model, steps):
    """Two micro-batches a step. Gives rank 0's state, whose buffers are the ones that count."""
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizers = models.optimizers_of(model)
    for samples in steps:
        model.zero_grad()
        for half, context in ((samples[:8], wrapped.no_sync), (samples[8:], nullcontext)):
            with context():
                (wrapped(as_dataclass(half)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    return model


if __name__ == "__main__":
    torch.manual_seed(int(os.environ["RANK"]))  # both start from rank 0's weights
    model = Normed(0)
    with trainer_of(model, exact=False, settings={"micro_batches": 2}) as trainer:
        steps = [step[trainer.rank] for step in samples_of([(16, 16)] * 20)]
        list(trainer.train(map(as_dataclass, steps)))
        ours = trainer.state_dict()
    models.assert_same_weights(ours, under_ddp(copy.deepcopy(model), steps))
    print("equal")
