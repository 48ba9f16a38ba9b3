"""The accelerator's whole path, Triton kernels included, against the plain PyTorch loop."""

import pytest
import torch

from nestc_runtime.devices import open_device
from nestc_runtime.tables.rows import DTYPES
from tests.support import reference
from tests.support.ranks import build, on_ranks
from tests.support.reference import ROWS, Reference, assert_same_state, state_of

pytest.importorskip("triton")


def trained(package, batches, ranks, seed, accelerator):
    """The first weights, and every rank's losses and last state."""
    shares = reference.shares(batches, ranks, seed)

    def train(trainer):
        first = trainer.state_dict()
        losses = [float(step.loss) for step in trainer.train(shares[trainer.rank])]
        return first, losses, state_of(trainer)

    def device():
        opened = open_device(accelerator, seed)
        opened.backend = "gloo"  # ranks that are threads share one device
        return opened

    results = on_ranks(package, ranks, train, seed, device)
    return results[0][0], [result[1:] for result in results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "seed", "sparse", "clip_norm", "lookahead", "store"),
    [
        (1, 0, "sgd", None, 2, "memory"),
        (1, 1, "adam", 0.3, 1, "device"),
        (1, 2, "adagrad", None, 0, "memory"),
        (2, 3, "rowwise_adagrad", 0.3, 1, "memory"),
        (2, 4, "sgd", None, 2, "device"),
        (2, 5, "adam", None, 1, "memory"),
    ],
)
def test_training_equals_the_plain_loop(
    ranks, seed, sparse, clip_norm, lookahead, store, accelerator
):
    text = reference.program(sparse, "adam", clip_norm)
    text = text.replace("dim = 6,", f"dim = 6, store = {store},")
    package = build(text, lookahead=lookahead, micro_batches=2)
    batches = reference.global_batches(4, seed=seed)
    first, results = trained(package, batches, ranks, seed, accelerator)
    plain = Reference(first, sparse, "adam", clip_norm)
    expected = plain.train(batches)
    for losses, state in results:
        assert losses == pytest.approx(expected, abs=1e-5)
        assert_same_state(state, plain.state())


@pytest.mark.parametrize(("dtype", "ranks"), [("fp16", 1), ("bf16", 2)])
def test_a_16_bit_table_is_rounded_once_in_each_update(dtype, ranks, accelerator):
    text = reference.program("sgd").replace(", init =", f", dtype = {dtype}, init =")
    batches = reference.global_batches(4)
    first, results = trained(build(text, micro_batches=2), batches, ranks, 1, accelerator)
    plain = Reference(first, "sgd")
    for batch in batches:
        plain.train([batch])
        for table in ROWS:
            weight = getattr(plain.model, table).weight
            weight.data = weight.data.to(DTYPES[dtype]).float()
    for table in ROWS:
        found, expected = results[0][1][f"{table}.weight"], plain.state()[f"{table}.weight"]
        assert found.dtype == DTYPES[dtype]
        # A sum taken in another order can fall on the other side of a rounding, but only rarely.
        assert (found.float() == expected).float().mean() > 0.97
        torch.testing.assert_close(
            found.float(), expected, rtol=torch.finfo(found.dtype).eps, atol=1e-5
        )
