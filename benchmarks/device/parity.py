"""Training against plain PyTorch on the CPU, while the device's streams are delayed at random."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from benchmarks.device.findings import Finding, attempt
from benchmarks.device.machine import open_accelerator
from nestc_runtime.devices import Accelerator
from nestc_runtime.training.trainer import Batch, Trainer
from tests.support import next_item, padded, reference
from tests.support.ranks import build, on_ranks

TOLERANCE = 1e-4  # for any one weight
ROUNDED_TOLERANCE = 0.1  # with bfloat16 products: for all weights, against the whole update
# ranks, sparse, store, lookahead, micro_batches
TABLE_CASES = (
    (1, "rowwise_adagrad", "device", 1, 1),
    (2, "rowwise_adagrad", "memory", 1, 2),
    (2, "rowwise_adagrad", "device", 2, 3),
    (1, "rowwise_adagrad", "memory", 0, 1),
    (1, "adam", "memory", 2, 4),
    (2, "adam", "device", 1, 2),
    (2, "sgd", "memory", 2, 1),
    (1, "adagrad", "device", 0, 2),
)
ATTENTION_CASES = (("hstu", "false"), ("hstu", "true"), ("fuxi", "false"), ("transformer", "false"))
RATE, HEADS = 0.05, 2
ATTENTION = """
pipeline attention
input history : ids(max = {longest})
input times   : ids(max = {longest})
table items (rows = {rows}, dim = {dim}, init = normal(std = 0.3))
graph {{ state = {block}(items[history], layers = {layers}, heads = {heads}, times = times) }}
loss mse(state, 1)
train {{ sparse = sgd(lr = {rate}), dense = sgd(lr = {rate}) }}
schedule {{ micro_batches = 2 }}
"""
State = dict[str, Tensor]


def tables(name: str) -> Iterator[Finding]:
    """One rank goes through the device's own library. Two share the device, over gloo."""
    toy = name == "virtual"

    def compare(
        seed: int, ranks: int, sparse: str, store: str, **schedule: int
    ) -> Iterator[Finding]:
        text = reference.program(sparse, "adam", clip_norm=0.3)
        package = build(text.replace(", init =", f", store = {store}, init ="), **schedule)
        batches = reference.global_batches(2 if toy else 12, seed=seed)
        first, last = _trained(package, batches, name, ranks, seed)
        yield _exact(
            last, reference.after(first, batches, sparse=sparse, dense="adam", clip_norm=0.3)
        )

    for seed, values in enumerate(TABLE_CASES[:2] if toy else TABLE_CASES):
        names = "ranks", "sparse", "store", "lookahead", "micro_batches"
        case = dict(zip(names, values, strict=True))
        yield from attempt(case, compare(seed, **case))


def attention(name: str) -> Iterator[Finding]:
    """The lists span several tiles of the kernels, and end at and beside a tile's edge."""
    toy = name == "virtual"
    lengths = [3, 0, 5] if toy else [200, 1, 0, 64, 129, 37, 128, 63]
    batches = [next_item.batch_of(lengths, seed) for seed in range(1 if toy else 4)]
    sizes = {"longest": max(lengths), "dim": 8 if toy else 64, "layers": 1 if toy else 2}

    def compare(block: str, autocast: str) -> Iterator[Finding]:
        text = ATTENTION.format(block=block, rows=next_item.ROWS, heads=HEADS, rate=RATE, **sizes)
        first, last = _trained(build(text, autocast=autocast), batches, name)
        plain = _padded_training(block, first, batches)
        yield _rounded(first, last, plain) if autocast == "true" else _exact(last, plain)

    def compare_with_cpu() -> Iterator[Finding]:
        """Negatives and dropout are nestc's own draws, so its CPU path is the reference here."""
        package = build(next_item.program("hstu", dropout=0.1), micro_batches=2)
        short = [next_item.batch_of([9, 2, 0, 5], seed) for seed in range(len(batches))]
        _, last = _trained(package, short, name)
        with package.Trainer(device="cpu") as trainer:
            yield _exact(last, _train(trainer, short)[1])

    for block, autocast in ATTENTION_CASES:
        yield from attempt({"block": block, "autocast": autocast}, compare(block, autocast))
    yield from attempt({"loss": "sampled_softmax", "against": "cpu"}, compare_with_cpu())


class Delaying:
    """A driver whose streams are kept busy, now and then, just before an operation's work."""

    def __init__(self, device: Accelerator, seed: int) -> None:
        self._driver, self._random = device.driver, random.Random(seed)
        side = 2 if device.location.type == "cpu" else 2048
        with device.blocking():
            self._matrix = torch.zeros(side, side, device=device.location)

    def __getattr__(self, name: str) -> object:
        return getattr(self._driver, name)

    @contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        with self._driver.stream(stream):
            for _ in range(self._random.choice([0, 0, 0, 0, 3, 30])):
                self._matrix @ self._matrix
            yield


def _trained(
    package: ModuleType, batches: Sequence[Batch], name: str, ranks: int = 1, seed: int = 0
) -> tuple[State, State]:
    def delayed() -> Accelerator:
        device: Any = open_accelerator(name, seed)
        device.driver = Delaying(device, seed)
        device.backend = device.backend if ranks == 1 else "gloo"
        return device

    if ranks > 1:
        shares = reference.shares(batches, ranks, seed)
        return on_ranks(package, ranks, lambda t: _train(t, shares[t.rank]), seed, delayed)[0]
    device = delayed()
    if not dist.is_initialized():
        dist.init_process_group(device.backend, store=dist.HashStore(), rank=0, world_size=1)
    with package.Trainer(seed, device, group=dist.group.WORLD) as trainer:
        return _train(trainer, batches)


def _train(trainer: Trainer, batches: Sequence[Batch]) -> tuple[State, State]:
    first = trainer.state_dict()
    for _ in trainer.train(batches):
        pass
    return first, reference.state_of(trainer)


def _padded_training(block: str, first: State, batches: Sequence[Batch]) -> State:
    weights = {name: value.clone().requires_grad_() for name, value in first.items()}
    optimizer = torch.optim.SGD(weights.values(), RATE)
    for batch in batches:
        (ids, real), (times, _) = padded.pad(*batch["history"]), padded.pad(*batch["times"])
        tokens = functional.embedding(ids, weights["items.weight"])
        optimizer.zero_grad()
        (padded.states(block, weights, tokens, HEADS, times)[real] - 1).square().mean().backward()
        optimizer.step()
    return {name: value.detach() for name, value in weights.items()}


def _exact(found: State, expected: State) -> Finding:
    error = float(_differences(found, expected).abs().max())
    return {"largest_error": error, "ok": error < TOLERANCE}


def _rounded(first: State, found: State, expected: State) -> Finding:
    error = float(_differences(found, expected).norm() / _differences(first, expected).norm())
    return {"relative_error": error, "ok": error < ROUNDED_TOLERANCE}


def _differences(found: State, expected: State) -> Tensor:
    return torch.cat([(found[name] - value).flatten() for name, value in expected.items()])
