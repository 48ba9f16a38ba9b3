"""A step that is not finite anywhere changes nothing, and its error names a weight or a table."""

import functools
import math
from importlib import import_module

import pytest
import torch

from nestc_codegen.kernels.optimizers import OPTIMIZERS
from nestc_runtime.errors import StepError
from nestc_runtime.training import pipeline
from nestc_runtime.training.overflow import safe_row_gradient
from tests.support.ranks import build, hostile, on_ranks
from tests.support.reference import assert_same_state, shares, state_of

PROGRAM = """\
pipeline steep
input user   : id
input items  : ids(max = 9)
input digits : float
input label  : float
table calm  (rows = 40, dim = 4, init = normal(std = 0.5), dtype = {dtype})
table users (rows = {rows}, dim = 4, init = normal(std = 0.5), dtype = {dtype})
graph {{
  bag   = sum(users[items])
  top   = module("tests.support.user_modules:Steep", bag, digits, out = 4, of = "{of}")
  guess = linear(top + calm[user], 1)
}}
loss mse(guess, label)
train {{ sparse = {sparse}, dense = {dense}, clip_norm = {clip} }}
"""
DEFAULTS = {"of": "rows", "rows": 40, "dtype": "fp32", "clip": "none"}
DEFAULTS |= {"sparse": "adagrad(lr = 0.1)", "dense": "sgd(lr = 0.01, momentum = 0.5)"}
SGD = {"sparse": "sgd(lr = 1)"}
BAD_ROWS = "the gradient of table `users` is not finite"
BAD_WEIGHT = "the gradient of `top.w` is not finite"
ROWS_OVERFLOW = "the update would overflow table `users`, or its optimizer's state"
WEIGHT_OVERFLOWS = "the update would overflow `top.w`, or its optimizer's state"
PLACES = [(1, lambda: "cpu"), (2, hostile())]
MORE_PLACES = [(3, lambda: "cpu"), (1, hostile(1))]


@functools.cache
def package(**options):
    settings = {key: x for key, x in options.items() if key not in DEFAULTS}
    return build(PROGRAM.format(**DEFAULTS | options), **settings)


def batches(factor, steps=5):
    """In step 2, the last sample's gradient is `factor` times as large. No other step has id 39."""
    generator, made = torch.Generator().manual_seed(0), []
    for step in range(steps):
        user, ids = torch.randint(8, (6,), generator=generator), torch.arange(step, step + 12) % 7
        digits = torch.zeros(6)
        if step == 2:
            ids[-2:], digits[-1] = 39, -1 if math.isnan(factor) else min(math.log10(factor), 99)
        lists = ids, torch.full((6,), 2)
        made.append({"user": user, "items": lists, "digits": digits, "label": user / 8})
    return made


def check_refused(options, factor, cause, places):
    made = batches(factor)
    for ranks, device in places:

        def run(trainer, ranks=ranks):
            stream, steps = iter(shares(made, ranks)[trainer.rank]), []
            with pytest.raises(StepError) as caught:
                steps.extend(step.index for step in trainer.train(stream))
            stopped = state_of(trainer)
            steps.extend(step.index for step in trainer.train(stream))
            return str(caught.value), steps, stopped, state_of(trainer)

        def without_it(trainer, ranks=ranks):
            own = shares(made, ranks)[trainer.rank]
            list(trainer.train(own[:2]))
            stopped = state_of(trainer)
            list(trainer.train(own[3:]))
            return (
                f"step 2: {cause}; no weight was changed",
                [0, 1, 2, 3],
                stopped,
                state_of(trainer),
            )

        found = on_ranks(package(**options), ranks, run, device=device)
        expected = on_ranks(package(**options), ranks, without_it, device=device)
        for own, right in zip(found, expected, strict=True):
            assert own[:2] == right[:2]
            torch.testing.assert_close(own[2:], right[2:], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "factor", "cause"),
    [({}, math.inf, BAD_ROWS), ({}, 1e25, ROWS_OVERFLOW), ({"of": "w"}, math.nan, BAD_WEIGHT)],
)
def test_the_step_changes_nothing_and_training_goes_on(options, factor, cause):
    check_refused(options, factor, cause, PLACES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "factor", "cause"),
    [
        ({"clip": 1}, math.nan, BAD_ROWS),
        ({"clip": 1, "of": "w"}, math.inf, BAD_WEIGHT),
        ({"early_rows": "true", "micro_batches": 2, "shard": "rows"}, math.nan, BAD_ROWS),
        ({"early_rows": "true", "shard": "rows", "store": "memory"}, 1e25, ROWS_OVERFLOW),
        ({"shard": "replicated"}, math.nan, BAD_ROWS),
        ({"shard": "replicated", "lookahead": 0}, 1e25, ROWS_OVERFLOW),
        ({"rows": "dynamic", "staleness": 1}, 1e25, ROWS_OVERFLOW),
        ({"dtype": "fp16", **SGD}, 1e7, ROWS_OVERFLOW),
        ({"dtype": "fp16", "send": "sums", "store": "memory", **SGD}, 1e7, ROWS_OVERFLOW),
        ({"sparse": "ftrl(lr = 0.1)"}, 1e25, ROWS_OVERFLOW),
        ({"of": "w", "dense": "adam(lr = 0.1)"}, 1e25, WEIGHT_OVERFLOWS),
    ],
)
def test_so_it_is_under_every_plan_and_for_every_kind_of_table(options, factor, cause):
    check_refused(options, factor, cause, PLACES + MORE_PLACES)


def test_a_root_at_zero_has_a_finite_loss_and_no_finite_gradient():
    text = """pipeline root; input x : floats(4)
    graph { it = module("tests.support.user_modules:Root", x, out = 4) }
    loss mse(it, 0); train { clip_norm = 1 }"""
    with build(text).Trainer(device="cpu") as trainer:
        with pytest.raises(StepError, match=r"^step 0: the gradient of `it\.w` is not finite"):
            list(trainer.train([{"x": torch.ones(3, 4)}]))
        assert trainer.state_dict()["it.w"].tolist() == [1, 0, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device"), PLACES)
def test_a_weight_at_the_edge_of_fp16_is_refused_only_when_it_would_pass_it(ranks, device):
    """Each use's gradient is small, but a row that is used nine times gets their sum."""
    text = """pipeline edge; input ids : ids(max = 9); input label : float
    table t (rows = 2, dim = 1, dtype = fp16, send = sums)
    graph { total = sum(t[ids]) }
    loss mse(total, label); train { sparse = sgd(lr = 1) }"""

    def run(trainer):
        trainer.load_state_dict({"t.weight": torch.tensor([[65472.0], [0]])})
        lists = torch.zeros(9, dtype=torch.int64), torch.tensor([9])
        pushes = [{"ids": lists, "label": torch.tensor([9.0 * x + 2])} for x in (65472, 65504)]
        with pytest.raises(StepError, match=r"^step 1: the update would overflow table `t`"):
            list(trainer.train(pushes if trainer.rank == ranks - 1 else []))
        return trainer.state_dict()["t.weight"][:, 0].tolist()

    assert on_ranks(build(text), ranks, run, device=device) == [[65504, 0]] * ranks


@pytest.mark.parametrize(("ranks", "device"), PLACES)
@pytest.mark.parametrize("of", ["rows", pytest.param("w", marks=pytest.mark.slow)])
def test_a_huge_gradient_that_overflows_nothing_is_trained(of, ranks, device, monkeypatch):
    def run(trainer):
        steps = list(trainer.train(shares(batches(1e18), ranks)[trainer.rank]))
        assert [step.index for step in steps] == [0, 1, 2, 3, 4]
        return state_of(trainer)

    built = package(of="w", dense="adam(lr = 0.1)") if of == "w" else package()
    found = on_ranks(built, ranks, run, device=device)[0]
    assert max(float(x.abs().max()) for x in found.values()) > 1e13
    monkeypatch.setattr(pipeline, "safe_row_gradient", lambda *_: math.inf)
    monkeypatch.setattr(pipeline, "safe_dense_gradient", lambda *_: math.inf)
    assert_same_state(found, on_ranks(built, ranks, run, device=device)[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_usual_optimizer_has_to_rehearse_a_gradient_of_100(name, dtype):
    text = PROGRAM.format(**DEFAULTS | {"sparse": f"{name}(lr = 0.1)", "dtype": dtype})
    assert safe_row_gradient(import_module(f"{build(text).__name__}.spec").SPEC) > 100


def test_an_ordinary_step_is_never_rehearsed(monkeypatch):
    monkeypatch.setattr(pipeline.Pipeline, "_explained", lambda *_: pytest.fail("it was"))
    with package().Trainer(device="cpu") as trainer:
        assert len(list(trainer.train(batches(1e6)))) == 5
