"""Whole programs, on several ranks, against each other and against the padded model."""

from pathlib import Path

import pytest
import torch

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.devices.virtual import VirtualDevice
from nestc_runtime.errors import BatchError
from nestc_runtime.sequences import attention
from nestc_runtime.sequences.blocks import HSTU, FuXi, Transformer
from nestc_runtime.sequences.softmax import SampledSoftmax
from nestc_runtime.training.negatives import drawn_ids
from tests.support import padded
from tests.support.marks import slow_after
from tests.support.next_item import BALANCED, LONGEST, NESTED, PLAIN, batch_of, program
from tests.support.ranks import build, on_ranks
from tests.support.reference import shares, split

STEPS = 20


def batches(longest=LONGEST):
    lengths = torch.randint(longest + 1, (STEPS, 12), generator=torch.Generator().manual_seed(0))
    return [batch_of(each, step) for step, each in enumerate(lengths)]


def train(package, own, device="cpu"):
    """The first weights, each step's loss, and the last weights."""

    def body(trainer):
        first = trainer.state_dict()
        losses = [float(step.loss) for step in trainer.train(own[trainer.rank])]
        return first, losses, trainer.state_dict()

    return on_ranks(package, len(own), body, seed=3, device=lambda: device)[0]


def assert_same_training(found, losses, weights):
    first, found_losses, last = found
    assert found_losses == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(last, weights, rtol=0, atol=1e-4)
    assert (last["items.weight"] - first["items.weight"]).abs().max() > 0.05


@pytest.mark.parametrize(
    ("kind", "timed"),
    slow_after(1, [("hstu", True), ("hstu", False), ("fuxi", True), ("transformer", True)]),
)
def test_training_is_that_of_the_padded_model(kind, timed):
    package = build(program(kind, timed=timed), **BALANCED if timed else NESTED)
    found = train(package, shares(batches(), 2, seed=0))
    weights = {name: value.clone().requires_grad_() for name, value in found[0].items()}
    dense = [value for name, value in weights.items() if name != "items.weight"]
    groups = [{"params": dense}, {"params": [weights["items.weight"]], "lr": 0.5}]
    optimizer, losses = torch.optim.SGD(groups, lr=0.05), []
    for step, batch in enumerate(batches()):
        negatives = torch.from_numpy(drawn_ids(*package.spec.SPEC.train.draws, 3, step))
        batch = batch if timed else {"history": batch["history"]}
        optimizer.zero_grad()
        (loss := padded.loss(kind, weights, batch, negatives, 2, 0.5)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert_same_training(found, losses, weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "negatives"),
    [
        ("hstu", ""),
        ("fuxi", ", per = sample, pool = 32, group = 2"),
        ("transformer", ", per = token, group = 2, share = logits"),
    ],
)
def test_no_split_changes_dropout_or_negatives(kind, negatives):
    text, data = program(kind, 0.3, negatives), batches(LONGEST + 3)
    _, losses, weights = train(build(text, **PLAIN), [data])
    sizes = ([4, 0, 8], [2, 10, 0], [4, 4, 4])
    own = list(zip(*(split(batch, sizes[n % 3]) for n, batch in enumerate(data)), strict=True))
    for schedule in (NESTED, BALANCED, BALANCED | {"cluster": "none", "micro_batches": 2}):
        assert_same_training(train(build(text, **schedule), own), losses, weights)


@pytest.mark.slow
def test_every_kind_of_target_survives_a_checkpoint_and_a_change_of_ranks(tmp_path):
    text = (Path(__file__).parents[2] / "codegen" / "sequences.nest").read_text()
    data = [batch | {"user": torch.arange(12) % 9} for batch in batches()[:6]]

    def first_half(trainer):
        list(trainer.train(data[:3]))
        trainer.save(tmp_path)
        list(trainer.train(data[3:]))
        return trainer.state_dict(), trainer.evaluate(data)

    def second_half(trainer):
        trainer.load(tmp_path)
        list(trainer.train(shares(data[3:], 2)[trainer.rank]))
        return trainer.state_dict(), trainer.evaluate(shares(data, 2)[trainer.rank])

    (expected,) = on_ranks(build(text, **PLAIN), 1, first_half, seed=5)
    found, _ = on_ranks(build(text, **NESTED), 2, second_half, seed=6)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")
@pytest.mark.parametrize("device", ["cpu", "virtual"])
@pytest.mark.parametrize(
    ("kind", "negatives"),
    [("hstu", ""), ("fuxi", ", per = sample"), ("transformer", ", per = token, dtype = fp16")],
)
def test_short_long_and_empty_lists_train(kind, negatives, device):
    data = [batch_of(lengths) for lengths in ([0, 1, 1, 0], [0, 0], [1, 2, 40, 0], [1, 1])]
    package = build(program(kind, 0.3, negatives), dense="adam", sparse="adam", **NESTED)
    _, losses, weights = train(package, shares(data, 2), device)
    assert [loss > 0 for loss in losses] == [False, False, True, False]
    assert all(weight.isfinite().all() for weight in weights.values())


def test_predictions_see_the_last_tokens_of_a_long_list_and_need_aligned_times():
    whole = batch_of([LONGEST + 4, 1, 3])
    cut = {name: (values[4:], torch.tensor([LONGEST, 1, 3])) for name, (values, _) in whole.items()}
    with build(program("fuxi", 0.3), **NESTED).Trainer() as trainer:
        first, second = (out["user"] for out in trainer.predict([whole, cut]))
        assert torch.equal(first, second) and first.any(1).tolist() == [True, False, True]
        with pytest.raises(BatchError, match="`history` and `times` are combined token by token"):
            list(trainer.predict([whole | {"times": batch_of([3, 3, 3])["times"]}]))


@pytest.mark.slow
def test_generated_data_can_be_learnt():
    with build(program("hstu"), dense="adam(lr = 0.01)", **PLAIN).Trainer() as trainer:
        data, held_out = (GeneratedData(trainer.spec, Share(32, 0, 1), 0, x) for x in (False, True))
        before = trainer.evaluate(held_out.batches())["hits"]
        list(trainer.train(data.batches()))
        assert trainer.evaluate(held_out.batches())["hits"] > before + 0.2


def watch_waits(monkeypatch, device, *layers):
    """For each call of one of the layers, what made the host wait for the device."""
    waits = []

    def watched(forward):
        def call(*arguments):
            device.driver.take_waits()
            result = forward(*arguments)
            waits.append(device.driver.take_waits())
            return result

        return call

    for layer in layers:
        monkeypatch.setattr(layer, "forward", watched(layer.forward))
    return waits


@pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")
@pytest.mark.parametrize(
    ("kind", "negatives"),
    [
        ("fuxi", ", per = sample"),
        ("transformer", ", per = token, group = 2, share = logits"),
    ],
)
def test_an_accelerator_gets_the_same_results_and_never_makes_the_host_wait(
    kind, negatives, monkeypatch
):
    package, data = build(program(kind, 0.3, negatives), **NESTED), batches()[:2]
    device = VirtualDevice(0, "host")

    def body(trainer):
        return [float(step.loss) for step in trainer.train(data)], trainer.evaluate(data)

    ((losses, metrics),) = on_ranks(package, 1, body)
    waits = watch_waits(monkeypatch, device, FuXi, Transformer, SampledSoftmax)
    assert on_ranks(package, 1, body, device=lambda: device) == [(pytest.approx(losses), metrics)]
    assert set(waits) == {()}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")
@pytest.mark.parametrize(
    ("kind", "timed"), [("hstu", False), ("fuxi", True), ("transformer", True)]
)
def test_the_attention_kernels_train_as_the_cpu_does_and_never_make_the_host_wait(
    kind, timed, monkeypatch
):
    package = build(program(kind, 0.3, timed=timed), lookahead=2, micro_batches=2)
    data = [batch_of(lengths, n) for n, lengths in enumerate(([9, 0, 4], [2, 12, 1], [5, 7]))]

    def body(trainer):
        losses = [step.loss for step in trainer.train(data)]
        return losses, trainer.state_dict(), list(trainer.predict(data[:1]))

    expected, device = on_ranks(package, 1, body), VirtualDevice()
    monkeypatch.delattr(attention, "_attend_tile")  # the twin
    waits = watch_waits(monkeypatch, device, HSTU, FuXi, Transformer)
    found = on_ranks(package, 1, body, device=lambda: device)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert set(waits) == {()}
