"""Modules that mix samples: `exact = false` against real DDP, and `group` against a plain loop."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nestc import BatchError, ModuleError, StepError
from nestc_runtime.batches.checking import checked
from nestc_runtime.batches.snapshots import snapshot
from nestc_runtime.dense.module_options import group_of, is_exact
from nestc_runtime.dense.modules import load_module
from nestc_runtime.devices.cpu import CpuDevice
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.serving.runner import Runner
from tests.support.ranks import build, gloo_groups, hostile, on_ranks

PROGRAM = """
pipeline mixing
input user : id
input seen : ids(max = 3)
input label : float
table items (rows = 9, dim = 4)
graph { top = module("%s:%s", items[user], items[seen], out = 1, %s) }
loss mse(top, label)
output score = top
train { sparse = sgd(lr = 0.1), dense = sgd(lr = 0.1) }
"""


class Normed(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(p), nn.Linear(4, 1))
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("bound", torch.tensor([-torch.inf]))

    def forward(self, x, seen):
        if self.training:  # unlike a running mean, it acts on the result, and is assigned anew
            self.level = 0.5 * self.level + x.detach().mean()
        return self.layers(x).maximum(self.bound) + self.level


class Listwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)

    def forward(self, x, seen):
        return self.score(x - x.mean(0) + seen[0].sum(0) / len(x)) + seen[1].flip(0)[:, None]


class Takes(nn.Linear):
    def __init__(self, group=None, exact=None, like=None):
        super().__init__(4, 1)
        self.given = group, exact, like

    def forward(self, x, seen):
        return super().forward(x)


class TakesAny(Takes):
    def __init__(self, **keywords):
        super().__init__(**keywords)


class Plain(nn.Module):
    def __init__(self, kind, weights):
        super().__init__()
        self.items, self.top = nn.Embedding(9, 4), kind()
        self.load_state_dict(weights)

    def forward(self, batch):
        values, lengths = batch["seen"]
        return self.top(self.items(batch["user"]), (self.items(values), lengths))[:, 0]


@functools.cache
def package(kind, options, **settings):
    return build(PROGRAM % (__name__, kind, options), **settings)


def batch(step, first=0, stop=12):
    random = torch.Generator().manual_seed(step)
    user, lengths = (torch.randint(n, (12,), generator=random) for n in (9, 4))
    lists = torch.randint(9, (int(lengths.sum()),), generator=random).split(lengths.tolist())
    seen = torch.cat([lengths[:0], *lists[first:stop]]), lengths[first:stop]
    return {"user": user[first:stop], "seen": seen, "label": (user % 2).float()[first:stop]}


def under_ddp(weights, steps):
    """Two ranks, each of which accumulates two micro-batches of 3 samples. Gives rank 0's state."""
    join = gloo_groups(2)

    def train(rank):
        group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), rank, 2)
        gloo = torch.distributed.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        group._register_backend(torch.device("cpu"), gloo, join(rank))
        model = DistributedDataParallel(
            Plain(Normed, weights), process_group=group, find_unused_parameters=True
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(steps):
            for first, mode in (6 * rank, model.no_sync), (6 * rank + 3, nullcontext):
                part = batch(step, first, first + 3)
                with mode():
                    ((model(part) - part["label"]).square().mean() / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    with ThreadPoolExecutor(2) as threads:
        first, _ = threads.map(train, range(2))
    return first.module.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("device", [lambda: "cpu", hostile(3)])
def test_batch_norm_equals_ddp_through_looks_failures_and_a_resume(tmp_path, device):
    inexact = package("Normed", "exact = false", micro_batches=2, cluster="keys")

    def own(trainer, steps):
        return [batch(step, 6 * trainer.rank, 6 * trainer.rank + 6) for step in steps]

    def begin(trainer):
        first = trainer.state_dict()
        for step in trainer.train(own(trainer, range(9))):
            list(trainer.predict(own(trainer, [0])))  # the next batch is computed, and dropped
            if step.index == 2:
                break
        (bad,) = own(trainer, [3])
        with pytest.raises(StepError, match="the loss is inf"):
            list(trainer.train([bad | {"label": bad["label"] + 1e30}]))
        trainer.save(tmp_path)
        return first

    def resume(trainer):
        trainer.load(tmp_path)
        list(trainer.train(own(trainer, range(3, 6))))
        return trainer.state_dict()

    expected = under_ddp(on_ranks(inexact, 2, begin, device=device)[0], steps=6)
    assert expected["top.layers.0.num_batches_tracked"] == 12
    for found in on_ranks(inexact, 2, resume, device=device):
        torch.testing.assert_close(found, dict(expected), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_dropout_acts_in_training_alone():
    with package("Normed", "exact = false, p = 0.5", micro_batches=1).Trainer() as trainer:
        weights, losses = trainer.state_dict(), set()
        for _ in range(4):
            trainer.load_state_dict(weights)
            losses |= {float(step.loss) for step in trainer.train([batch(0)])}
        first, second = trainer.predict([batch(1)] * 2)
    assert len(losses) > 1
    assert first["score"].equal(second["score"])


def test_the_proof_says_what_is_given_up():
    proof = package("Normed", "exact = false, p = 0.5", micro_batches=1).proof
    assert "given up: `top` has `exact = false`, so results depend on" in str(proof)
    assert len(proof.to_json()["given_up"]) == 1
    assert "holds no randomness" not in str(proof)
    assert "given_up" not in package("Takes", "group = 5").proof.to_json()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cuts", "settings"),
    [
        ((0, 11), {"micro_batches": 1}),
        ((0, 3, 11), {"micro_batches": 2, "cluster": "keys"}),
        ((0, 9, 9, 11), {"micro_batches": 2, "balance": "tokens"}),
    ],
)
def test_a_module_with_a_group_is_called_on_each_run(cuts, settings):
    def train(trainer):
        first, own = trainer.state_dict(), cuts[trainer.rank : trainer.rank + 2]
        list(trainer.train(batch(step, *own) for step in range(4)))
        return first, trainer.state_dict(), *trainer.predict([batch(4, *own)])

    def scores(step):
        return torch.cat([model(batch(step, at, min(at + 3, 11))) for at in range(0, 11, 3)])

    ranks = on_ranks(package("Listwise", "group = 3", **settings), len(cuts) - 1, train)
    model = Plain(Listwise, ranks[0][0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        (scores(step) - batch(step, 0, 11)["label"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    found = ranks[0][1], torch.cat([outputs["score"][:, 0] for *_, outputs in ranks])
    torch.testing.assert_close(found, (dict(model.state_dict()), scores(4)), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_only_a_group_that_is_not_the_constructor_s_restricts_the_shares():
    def train(trainer):
        return len(list(trainer.train([batch(0, 0, 4)])))

    assert on_ranks(package("Takes", "group = 5"), 2, train) == [1, 1]
    with pytest.raises(BatchError, match="splits a `group` of 3"):
        on_ranks(package("Listwise", "group = 3", micro_batches=1), 2, train)


@pytest.mark.parametrize("kind", ["Takes", "TakesAny"])
def test_a_constructor_gets_the_keywords_that_it_takes(kind):
    module = load_module(0, "top", f"{__name__}:{kind}", {"group": 4, "exact": False, "like": 2})
    assert (module.given, group_of(module), is_exact(module)) == ((4, False, 2), None, False)


def test_a_constructor_that_passes_keywords_on_is_spared_the_options():
    keywords = {"input_size": 2, "hidden_size": 2, "group": 4, "exact": False}
    module = copy.deepcopy(load_module(0, "top", "torch.nn:GRU", keywords))
    assert (group_of(module), is_exact(module)) == (4, False)


@pytest.mark.parametrize(
    ("path", "keywords", "cause"),
    [
        (f"{__name__}:Normed", {}, r"`top\.layers\.0` is a BatchNorm1d.*`exact = false`"),
        ("torch.nn:Dropout", {"exact": True}, r"`top` is a Dropout.*`exact = false`"),
        ("torch.nn:Dropout", {"group": 2}, r"`top` is a Dropout.*`exact = false`"),
        (f"{__name__}:Normed", {"group": 2}, "keeps statistics.*track_running_stats=False"),
        (f"{__name__}:Normed", {"group": "all"}, "unexpected keyword argument 'group'"),
        ("torch.nn:SyncBatchNorm", {"num_features": 2, "exact": False}, "use a BatchNorm1d"),
    ],
)
def test_a_refusal_names_the_layer_and_the_option(path, keywords, cause):
    with pytest.raises(ModuleError, match=cause):
        load_module(0, "top", path, keywords)


@pytest.mark.slow
def test_a_server_keeps_the_samples_of_two_requests_apart(tmp_path):
    grouped = package("Listwise", "group = 3", micro_batches=1)
    requests = [batch(0, 0, 2), batch(1, 0, 4)]
    with grouped.Trainer(device="cpu") as trainer:
        trainer.save(tmp_path)
        expected, spec = list(trainer.predict(requests)), trainer.spec
    runner = Runner(LoadedPackage.of(grouped, "host"), CpuDevice(), tmp_path)
    columns = [checked(snapshot(x, list(x)), spec, spec.predict) for x in requests]
    found = [{"score": torch.tensor(each["score"])} for each in runner.predict(columns)]
    torch.testing.assert_close(found, expected)
