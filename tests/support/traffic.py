"""Counts what the real runtime's all-to-alls carry."""

import threading
from collections import Counter
from typing import NamedTuple

from nestc_runtime.distributed.network import Network
from nestc_runtime.plan import Operation
from nestc_runtime.training.stages import STAGES


class Message(NamedTuple):
    operation: Operation
    batch: int
    source: int
    target: int


def watch_traffic(monkeypatch):
    """A `Counter` of bytes by `Message`, which fills as ranks train."""
    sent, running, lock = Counter(), threading.local(), threading.Lock()
    exchange = Network.exchange

    def counted(network, send, sizes, *rest):
        if task := getattr(running, "task", None):
            for target, piece in enumerate(send.split(list(sizes))):
                if piece.nbytes and target != network.rank:
                    with lock:
                        sent[Message(task.operation, task.batch, network.rank, target)] += (
                            piece.nbytes
                        )
        exchange(network, send, sizes, *rest)

    def watched(stage):
        def run(task, **buffers):
            running.task = task
            try:
                return stage(task, **buffers)
            finally:
                running.task = None

        return run

    monkeypatch.setattr(Network, "exchange", counted)
    for kind, stage in list(STAGES.items()):
        monkeypatch.setitem(STAGES, kind, watched(stage))
    return sent
