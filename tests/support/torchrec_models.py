"""Models and batches made of TorchRec's own classes, and a plain loop to compare a trainer with.

A test that imports this module is skipped where TorchRec is not installed.
"""

import copy
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import nestc
from tests.support.ranks import on_ranks

pytest.importorskip("torchrec", reason="TorchRec is not installed; .ci/torchrec runs these tests")

import torchrec
from torchrec.datasets.utils import Batch
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain

ROWS, DIM = 40, 8
SPARSE = "rowwise_adagrad(lr = 0.05, eps = 0.01)"
FEATURES = ["b", "unread", "user-id", "c", "a"]  # in no table's order


def dense_optimizer(named):
    return torch.optim.SGD([x for _, x in named], lr=0.05, momentum=0.5)


def bags(device=None, **options):
    """`shared` is read by two features, and `means` pools by the mean."""
    config = functools.partial(torchrec.EmbeddingBagConfig, ROWS, DIM, **options)
    tables = [
        config("shared", feature_names=["a", "b"]),
        config("means", feature_names=["c"], pooling=torchrec.PoolingType.MEAN),
        config("2 users", feature_names=["user-id"]),
    ]
    return torchrec.EmbeddingBagCollection(tables, device=device)


def dlrm(device=None, **options):
    return DLRMTrain(DLRM(bags(device, **options), 3, [16, DIM], [16, 1]))


def dlrm_dcn():
    return DLRMTrain(DLRM_DCN(bags(), 3, [16, DIM], [16, 1], 2, 4))


class DeepFm(nn.Module):
    """Takes a tuple, and returns the loss alone."""

    def __init__(self):
        super().__init__()
        self.net = SimpleDeepFMNN(3, bags(), 16, 4)

    def forward(self, batch):
        dense, sparse, labels = batch
        return functional.binary_cross_entropy(self.net(dense, sparse)[:, 0], labels)


class NextItem(nn.Module):
    """A GRU over a padded history. Its loss is a mean over tokens, whose classes are ids."""

    def __init__(self):
        super().__init__()
        items = torchrec.EmbeddingConfig(ROWS, DIM, "videos", feature_names=["a", "b"])
        self.items = torchrec.EmbeddingCollection([items])
        self.gru, self.head = nn.GRU(DIM, DIM, batch_first=True), nn.Linear(DIM, 5)

    def forward(self, batch):
        found, history = self.items(batch["sparse"]), batch["sparse"]["a"]
        context = found["b"].to_padded_dense(4).sum(1, keepdim=True)
        states, _ = self.gru(found["a"].to_padded_dense(4) + context)
        real = torch.arange(4) < history.lengths()[:, None]
        return functional.cross_entropy(self.head(states[real]), history.values() % 5), None


def tokens(batch):
    return batch["sparse"]["a"].lengths().sum()


@dataclass(frozen=True)
class Mixed:
    plain: Batch
    more: dict


class ManyCollections(nn.Module):
    """Two towers share one collection, another has per-id weights, and one table is frozen.

    Feature `a` reads two tables of one collection, and tables of two others.
    """

    def __init__(self):
        super().__init__()
        config = functools.partial(torchrec.EmbeddingBagConfig, ROWS, DIM)
        pair = [config("shared", feature_names=["a"]), config("frozen", feature_names=["a"])]
        self.left, self.pair = nn.ModuleList([bags()]), torchrec.EmbeddingBagCollection(pair)
        self.right = self.left[0]
        self.pair.embedding_bags["frozen"].weight.requires_grad_(False)
        self.scored = torchrec.EmbeddingBagCollection([config("w")], is_weighted=True)
        self.unused = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(ROWS, DIM, "absent")])
        self.shared, self.scale = nn.Linear(8 * DIM + 3, 1), nn.Parameter(torch.ones(()))

    def forward(self, batch):
        sparse, scores = batch.plain.sparse_features, batch.more["scores"]
        scaled = torchrec.KeyedJaggedTensor(
            ["w"], scores.values(), scores.weights() * self.scale, scores.lengths()
        )
        parts = [self.left[0](sparse).values(), self.right(sparse.permute([4, 0, 2, 3]))["b"]]
        parts += [self.pair(sparse).values(), self.scored(scaled)["w"], batch.plain.dense_features]
        logits = self.shared(torch.cat(parts, 1))[:, 0] * batch.more["temperature"]
        odd = torch.tensor([float(name.endswith("1")) for name in batch.more["names"]])
        return functional.binary_cross_entropy_with_logits(logits + odd, batch.plain.labels), logits


def jagged(samples, keys, weights=False):
    lists = [sample[key] for key in keys for sample in samples]
    values = torch.tensor([x for ids in lists for x in ids], dtype=torch.int64)
    lengths = torch.tensor([len(ids) for ids in lists], dtype=torch.int32)
    return torchrec.KeyedJaggedTensor(keys, values, values.cos() if weights else None, lengths)


def as_dataclass(samples):
    dense = torch.tensor([sample["dense"] for sample in samples]).view(-1, 3)
    return Batch(dense, jagged(samples, FEATURES), torch.tensor([x["label"] for x in samples]))


def as_tuple(samples):
    return tuple(vars(as_dataclass(samples)).values())


def as_dict(samples):
    return {"sparse": jagged(samples, FEATURES)}


def as_mixed(samples):
    more = {"scores": jagged(samples, ["w"], weights=True), "temperature": torch.tensor(0.5)}
    return Mixed(as_dataclass(samples), more | {"names": [f"n{len(x['w'])}" for x in samples]})


def samples_of(sizes, seed=0):
    """By step and rank. A size of None is a rank whose loader has ended."""
    generator = torch.Generator().manual_seed(seed)

    def draw(high, count):
        return torch.randint(high, (count,), generator=generator).tolist()

    def sample():
        lists = {key: draw(ROWS, draw(5, 1)[0]) for key in [*FEATURES, "w"]}
        return lists | {"dense": [x / 9 for x in draw(9, 3)], "label": float(draw(2, 1)[0])}

    return [[None if n is None else [sample() for _ in range(n)] for n in step] for step in sizes]


def optimizers_of(model):
    named = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
    tables = [x for name, x in named if ".embedding" in name]
    return [
        torchrec.optim.RowWiseAdagrad(tables, lr=0.05, eps=0.01),
        dense_optimizer([(name, x) for name, x in named if ".embedding" not in name]),
    ]


def plain_loop(model, batches):
    """Trains a copy, with TorchRec's own optimizer for the tables. Gives it and the losses."""
    model, losses = copy.deepcopy(model), []
    optimizers = optimizers_of(model)
    for batch in batches:
        model.zero_grad()
        result = model(batch)
        (loss := result[0] if isinstance(result, tuple) else result).backward()
        losses.append(loss.item())
        for optimizer in optimizers:
            optimizer.step()
    return model, losses


def trainer_of(model, **options):
    defaults = {"sparse": SPARSE, "dense_optimizer": dense_optimizer, "device": "cpu"}
    return nestc.from_torchrec(model, **defaults | options)


def with_trainers(model, ranks, body, device=lambda: "cpu", **options):
    """Calls `body(trainer)` on each rank. `model` may be a list, with one for each rank."""

    def make(seed, device, group):
        own = model[group.rank()] if isinstance(model, list) else model
        return trainer_of(own, seed=seed, device=device, group=group, **options)

    return on_ranks(SimpleNamespace(Trainer=make), ranks, body, device=device)


def assert_same_weights(ours, model, tolerance=1e-5):
    torch.testing.assert_close(ours, dict(model.state_dict()), rtol=0, atol=tolerance)
