"""Every metric equals scikit-learn's, on any ranks, with ties, weights, masks and one class."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from nestc import BatchError
from nestc_runtime.model.metrics import auc
from tests.support.ranks import build, hostile, on_ranks, outcomes_on_ranks
from tests.support.reference import shares

KINDS = {
    "auc": "auc(score, label{})",
    "gauc": "auc(score, label, by = user{})",
    "logloss": "logloss(score, label{})",
    "ne": "ne(score, label{})",
    "calibration": "calibration(score, label{})",
    "mse": "mse(pair, concat(label, score){})",
    "average": "average(pair{})",
}
FORMS = {
    "plain": "",
    "weighted": ", sample_weight = weight",
    "masked": ", mask = kept",
    "both": ", sample_weight = weight, mask = kept",
}
HEAD = """
pipeline measured
input user   : id
input seen   : ids(max = 4)
input score  : float
input label  : float
input weight : float
input kept   : float
input pair   : floats(2)
table items (rows = 9, dim = 1)
loss mse(sum(items[seen]), label)
"""
PROGRAM = HEAD + "".join(
    f"metric {kind}_{form} = {call.format(options)}\n"
    for kind, call in KINDS.items()
    for form, options in FORMS.items()
)


def samples(count, seed=0, **given):
    random = np.random.default_rng(seed)
    columns = {
        "user": random.integers(12, size=count) * -(2**59),
        "score": random.integers(-6, 6, count) / 4,  # with many ties
        "label": (random.random(count) < 0.3) * 1.0,
        "weight": random.integers(5, size=count) * 0.375,
        "kept": (random.random(count) < 0.7) * -2.0,
        "pair": random.normal(size=(count, 2)).astype(np.float32).astype(float),
    }
    return columns | {name: np.broadcast_to(x, count).copy() for name, x in given.items()}


def batches_of(columns, size=50):
    tensors = {
        k: torch.tensor(x, dtype=None if k == "user" else torch.float32) for k, x in columns.items()
    }
    firsts = range(0, len(columns["score"]), size)
    return [{name: x[first : first + size] for name, x in tensors.items()} for first in firsts]


def evaluate(package, ranks, batches, **options):
    own = shares(batches, ranks, 1)
    first, *others = on_ranks(package, ranks, lambda t: t.evaluate(own[t.rank]), **options)
    assert all(str(other) == str(first) for other in others)
    return first


def has_both(label, weight):
    return weight @ label > 0 and weight @ (1 - label) > 0


def gauc(user, score, label, weight):
    each = [user == one for one in np.unique(user)]
    each = [own for own in each if has_both(label[own], weight[own])]
    aucs = [sk.roc_auc_score(label[own], score[own], sample_weight=weight[own]) for own in each]
    return np.average(aucs, weights=[weight[own].sum() for own in each]) if each else math.nan


def scikit_learn(user, score, label, weight, pair, kept):
    if not weight.sum():
        return dict.fromkeys(KINDS, math.nan)
    chance, rate = 1 / (1 + np.exp(-score)), np.average(label, weights=weight)

    def log_loss(chances):
        return sk.log_loss(label, chances, sample_weight=weight, labels=[0, 1])

    both = has_both(label, weight)
    return {
        "auc": sk.roc_auc_score(label, score, sample_weight=weight) if both else math.nan,
        "gauc": gauc(user, score, label, weight),
        "logloss": log_loss(chance),
        "ne": log_loss(chance) / log_loss(np.full(len(label), rate)) if both else math.nan,
        "calibration": weight @ chance / (weight @ label) if rate else math.nan,
        "mse": sk.mean_squared_error(np.c_[label, score], pair, sample_weight=weight),
        "average": np.average(pair.mean(1), weights=weight),
    }


def expected(columns):
    found = {}
    for form, options in FORMS.items():
        kept = columns["kept"] != 0 if "mask" in options else slice(None)
        some = {name: x[kept] for name, x in columns.items()}
        if "weight" not in options:
            some["weight"] = np.ones_like(some["weight"])
        found |= {f"{kind}_{form}": value for kind, value in scikit_learn(**some).items()}
    return pytest.approx(found, abs=1e-9, nan_ok=True)


@pytest.fixture(scope="module")
def package():
    return build(PROGRAM, micro_batches=2)


CASES = {
    "ties": {},
    "one score": {"score": 0.5},
    "no positive": {"label": 0.0},
    "no negative": {"label": 1.0},
    "one user": {"user": 7},
    "a user for each sample": {"user": np.arange(120)},
    "nothing kept": {"kept": 0.0},
    "only the last samples kept": {"kept": (np.arange(120) > 104) * 1.0},
}


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_metrics_equal_scikit_learn_s(package, case, ranks, monkeypatch):
    monkeypatch.setattr(auc, "_SORTED_AT_ONCE", 16)
    columns = samples(120, **CASES[case])
    assert evaluate(package, ranks, batches_of(columns)) == expected(columns)


def test_metrics_are_the_same_over_an_accelerator_s_network(package):
    columns = samples(120)
    assert evaluate(package, 2, batches_of(columns), device=hostile()) == expected(columns)


def test_fewer_samples_than_ranks(package):
    columns = samples(2, label=[0.0, 1.0], score=[0.0, 1.0], user=1)
    assert evaluate(package, 3, batches_of(columns)) == expected(columns)


def test_no_rank_sorts_all_the_rows_of_an_auc(monkeypatch):
    sizes, pairs = [], auc._pairs
    monkeypatch.setattr(auc, "_pairs", lambda rows: sizes.append(len(rows.scores)) or pairs(rows))
    both = build(HEAD + "metric a = auc(score, label)\nmetric g = auc(score, label, by = user)")
    columns = samples(3000, user=np.arange(3000) // 10, score=np.linspace(0, 1, 3000))
    evaluate(both, 3, batches_of(columns, 1000))
    assert sum(sizes) == 6000 and max(sizes) < 1300


def test_tokens_take_their_sample_s_user_weight_and_label():
    text = (
        HEAD
        + """metric g = auc(items[seen], label, by = user, sample_weight = weight)
    metric m = average(items[seen], mask = seen != 0)
    metric l = auc(score, label, by = last(seen))"""
    )
    columns, rows = samples(60), torch.arange(9.0)[:, None] % 4
    lengths = np.arange(60) % 5
    seen, (batch,) = np.arange(lengths.sum()) * 7 % 9, batches_of(columns, 60)
    batch["seen"] = torch.tensor(seen), torch.tensor(lengths)
    own = shares([batch], 2, None)

    def body(trainer):
        trainer.load_state_dict({"items.weight": rows})
        return trainer.evaluate(own[trainer.rank])

    user, label, weight = (columns[name].repeat(lengths) for name in ("user", "label", "weight"))
    some = lengths > 0
    lasts = seen[lengths.cumsum()[some] - 1], columns["score"][some], columns["label"][some]
    wanted = {
        "g": gauc(user, seen % 4, label, weight),
        "m": (seen % 4)[seen != 0].mean(),
        "l": gauc(*lasts, np.ones(some.sum())),
    }
    assert on_ranks(build(text, micro_batches=3), 2, body)[0] == pytest.approx(wanted)


def test_what_is_not_finite_is_an_error_on_every_rank_that_names_its_row_unless_masked():
    logged = build(HEAD + "metric a = auc(log1p(score), label, mask = kept)", micro_batches=2)
    columns = samples(120, score=1.0, kept=1.0)
    columns["score"][[20, 93, 110]], columns["kept"][20] = -3, 0
    own = shares(batches_of(columns), 2, None)
    for outcome in outcomes_on_ranks(logged, 2, lambda t: t.evaluate(own[t.rank])):
        with pytest.raises(BatchError, match="the metric `a` is nan for row 94 of the data"):
            outcome.result()


LABELLED = """
pipeline labelled
input score : float
input label : float
input soft  : float
input kept  : float
graph { logit = linear(score, 2) }
loss bce(logit, concat(soft, label))
metric ranked = auc(score, label)
metric masked = ne(score, soft, mask = kept)
metric hidden = logloss(score, label, mask = label >= 0)
"""


def test_a_label_outside_0_to_1_is_refused_where_it_counts():
    def batch(label=1.0, soft=0.3, kept=1.0):
        columns = {"score": [0, 1], "label": [label, 1], "soft": [1, soft], "kept": [1, kept]}
        return [{name: torch.tensor(x, dtype=torch.float32) for name, x in columns.items()}]

    with build(LABELLED).Trainer() as trainer:
        assert len(list(trainer.train(batch()))) == 1
        for label in (-1, 5):
            with pytest.raises(BatchError, match=f"input `label` has {label}.0 in sample 0, but"):
                list(trainer.train(batch(label)))
        assert trainer.steps == 1
        with pytest.raises(BatchError, match=r"input `soft` has 1\.1 in sample 1"):
            trainer.evaluate(batch(soft=1.1))
        assert trainer.evaluate(batch(label=-1, soft=7, kept=0))["ranked"] == 1
