"""A TorchRec model trains under `from_torchrec` as it does in a plain loop."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from nestc.cluster import CPU_CLUSTER
from nestc_runtime.training.engine.progress import Progress
from tests.support import torchrec_models as models
from tests.support.ranks import hostile
from tests.support.torchrec_models import (
    as_dataclass,
    assert_same_weights,
    plain_loop,
    samples_of,
    torchrec,
    trainer_of,
    with_trainers,
)

MODELS = {
    "dlrm": (models.dlrm, as_dataclass, None),
    "dcn": (models.dlrm_dcn, as_dataclass, None),
    "deepfm": (models.DeepFm, models.as_tuple, None),
    "sequence": (models.NextItem, models.as_dict, models.tokens),
    "collections": (models.ManyCollections, models.as_mixed, None),
}
# Ranks differ in their batches' sizes. At the end one has an empty batch, and then none.
SIZES = [(9, 7, 8)] * 17 + [(2, 1, 3), (5, 0, 1), (3, None, None)]


@pytest.fixture(autouse=True)
def same_weights():
    torch.manual_seed(0)


def batches_of(steps, form=as_dataclass):
    return [form(samples) for (samples,) in samples_of([(10,)] * steps)]


def compare(name, ranks, settings, device=lambda: "cpu"):
    build, form, count = MODELS[name]
    model, steps = build(), samples_of([sizes[:ranks] for sizes in SIZES])
    before, layers = copy.deepcopy(model), [(type(x), x.training) for x in model.modules()]

    def train(trainer):
        own = (form(step[trainer.rank]) for step in steps if step[trainer.rank] is not None)
        return [float(step.loss) for step in trainer.train(own)], trainer.state_dict()

    results = with_trainers(model, ranks, train, device, settings=settings, count=count)
    whole = [form([x for samples in step for x in samples or ()]) for step in steps]
    trained, expected = plain_loop(model, whole)
    for losses, weights in results:
        assert losses == pytest.approx(expected, abs=1e-5)
        assert_same_weights(weights, trained)
    assert_same_weights(model.state_dict(), before, tolerance=0)
    assert [(type(x), x.training) for x in model.modules()] == layers
    assert all(x.grad is None for x in model.parameters())
    model.load_state_dict(weights)


@pytest.mark.parametrize(
    ("name", "ranks", "micro_batches"),
    [
        *[("dlrm", 1, 1), ("dlrm", 3, 4), ("dcn", 2, 3), ("deepfm", 1, 4), ("deepfm", 3, 2)],
        *[("sequence", 1, 3), ("sequence", 3, 4), ("collections", 2, 1), ("collections", 1, 2)],
    ],
)
def test_twenty_steps_equal_a_plain_loop(name, ranks, micro_batches):
    compare(name, ranks, {"micro_batches": micro_batches})


def test_samples_may_be_clustered_and_rows_cached():
    compare("collections", 2, {"micro_batches": 3, "cluster": "keys", "store": "memory"})


def test_it_trains_on_the_virtual_device():
    compare("dlrm", 2, {"micro_batches": 2, "shard": "table", "send": "sums"}, hostile())


def test_wide_layers_are_summed_during_the_backward_pass(monkeypatch):
    model = models.DLRMTrain(models.DLRM(models.bags(), 3, [256, 256, models.DIM], [16, 1]))
    steps, announced = samples_of([(20, 12)] * 3), []
    monkeypatch.setattr(Progress, "announce", lambda _, part: announced.append(part))

    def train(trainer):
        list(trainer.train(as_dataclass(step[trainer.rank]) for step in steps))
        return trainer.state_dict()

    weights = with_trainers(model, 2, train, settings={"micro_batches": 2, "lookahead": 1})[0]
    assert_same_weights(weights, plain_loop(model, [as_dataclass(a + b) for a, b in steps])[0])
    assert announced


class Penalized(models.DLRMTrain):
    """Its loss has a gradient inside, so training takes second derivatives of the layers."""

    def forward(self, batch):
        dense = batch.dense_features.clone().requires_grad_()
        logits = self.model(dense, batch.sparse_features)
        (slopes,) = torch.autograd.grad(logits.sum(), dense, create_graph=True)
        return self.loss_fn(logits[:, 0], batch.labels) + 100 * slopes.square().mean()


def test_a_gradient_penalty_equals_a_plain_loop():
    model, batches = Penalized(models.dlrm().model), batches_of(5)
    with trainer_of(model) as trainer:
        list(trainer.train(batches))
        assert_same_weights(trainer.state_dict(), plain_loop(model, batches)[0])


def test_the_plan_is_fitted_to_the_first_batch():
    """Sums are the guess, but these lists have one id each, and few distinct ones."""
    tables = [torchrec.EmbeddingBagConfig(100_000, 64, name) for name in "abcd"]
    model = models.DLRMTrain(models.DLRM(torchrec.EmbeddingBagCollection(tables), 3, [64], [8, 1]))
    samples = [
        {name: [n * step % 7] for name in "abcd"} | {"dense": [n % 3, 1.0, 0], "label": n % 2}
        for step in range(1, 5)
        for n in range(512)
    ]

    def batch(first, size):
        own = samples[first : first + size]
        dense, labels = (torch.tensor([x[key] for x in own]) for key in ("dense", "label"))
        return models.Batch(dense, models.jagged(own, list("abcd")), labels)

    def train(trainer):
        plans, sends = [trainer.plan], [trainer.spec.groups[0].send]
        list(trainer.train(batch(at + 256 * trainer.rank, 256) for at in range(0, 2048, 512)))
        return {*plans, trainer.plan}, [*sends, trainer.spec.groups[0].send], trainer.state_dict()

    cluster = replace(CPU_CLUSTER, workers=2, workers_per_host=1, inter_host_gb_s=0.01)
    plans, sends, weights = with_trainers(model, 2, train, cluster=cluster)[0]
    assert (len(plans), sends) == (2, ["sums", "rows"])
    assert_same_weights(
        weights, plain_loop(model, [batch(at, 512) for at in range(0, 2048, 512)])[0]
    )


def test_a_loader_may_refill_one_batch():
    model, (batch,) = models.dlrm(), batches_of(1)

    def refilled(batch):
        for _ in range(8):
            batch.sparse_features.values().add_(1).remainder_(models.ROWS)
            batch.dense_features.add_(0.1)
            yield batch

    expected, _ = plain_loop(model, refilled(copy.deepcopy(batch)))
    with trainer_of(model) as trainer:
        list(trainer.train(refilled(batch)))
        assert_same_weights(trainer.state_dict(), expected)


def test_it_resumes_on_other_ranks_and_traces(tmp_path):
    model, batches, names = models.dlrm(), batches_of(6), []

    def first(trainer):
        with trainer.trace(tmp_path / "trace.json"):
            list(trainer.train(batches[:3] if trainer.rank else []))
        trainer.save(tmp_path / "saved")

    def make(named):
        names[:] = [name for name, _ in named]
        return models.dense_optimizer(named)

    with_trainers(model, 2, first)
    with trainer_of(models.dlrm(torch.device("meta")), dense_optimizer=make, seed=5) as trainer:
        trainer.load(tmp_path / "saved")
        assert [step.index for step in trainer.train(batches[3:])] == [3, 4, 5]
        assert_same_weights(trainer.state_dict(), plain_loop(model, batches)[0])
        owners = {name.rpartition(".")[0] for name in trainer.optimizer_state()}
        assert owners == dict(model.named_parameters()).keys()
        trainer.load_state_dict(model.state_dict())
        assert_same_weights(trainer.state_dict(), model, tolerance=0)
        assert "dense.0[t]" in trainer.plan
        assert "proved" in str(trainer.proof) and "sum(shared[a])" in trainer.program
    assert names == [name for name, _ in model.named_parameters() if ".embedding" not in name]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_evaluate_and_predict_give_what_the_model_does():
    model, batches = models.dlrm(), batches_of(2)
    with trainer_of(model, settings={"micro_batches": 3, "cluster": "keys"}) as trainer:
        expected = [model(batch) for batch in batches]
        torch.testing.assert_close(list(trainer.predict(batches)), expected)
        mean = sum(loss.item() for loss, _ in expected) / 2
        assert trainer.evaluate(batches) == {"loss": pytest.approx(mean)}


def test_ranks_start_from_rank_0_s_weights():
    own = [models.dlrm(), models.dlrm()]
    settings = {"shard": "replicated"}
    for weights in with_trainers(own, 2, lambda trainer: trainer.state_dict(), settings=settings):
        assert_same_weights(weights, own[0], tolerance=0)


def tables_of(model, ranks=1):
    weights = with_trainers(model, ranks, lambda trainer: trainer.state_dict())[0]
    assert weights.keys() == model.state_dict().keys()
    return torch.cat([x for name, x in weights.items() if ".embedding" in name])


def test_tables_on_meta_start_within_their_config_s_range():
    model = models.dlrm(torch.device("meta"), weight_init_min=0.5, weight_init_max=0.7)
    rows = tables_of(model, 2)
    assert 0.5 <= rows.min() < 0.51 and 0.69 < rows.max() <= 0.7
    assert next(model.model.sparse_arch.parameters()).is_meta


def test_a_whole_model_on_meta_starts_from_its_own_initializers():
    with torch.device("meta"):
        model = models.NextItem()
    model.items.embedding_configs()[0].init_fn = lambda rows: nn.init.normal_(rows, 3, 0.1)
    rows = tables_of(model, 2)
    assert rows.equal(tables_of(model))
    assert (rows.mean(), rows.std()) == pytest.approx((3, 0.1), abs=0.02)
