"""Curves for TensorBoard."""

import time
from collections.abc import Mapping
from pathlib import Path

from nestc_runtime.errors import reporting_os_errors
from nestc_runtime.spec import Spec
from nestc_runtime.training.trainer import Step

FLUSH_SECONDS = 5.0


class Curves:
    """Reading a loss waits for the device, so steps are kept and written a few seconds' at once."""

    def __init__(self, folder: Path, spec: Spec, steps: int) -> None:
        """Hides whatever a run that was cut short logged after that many steps."""
        from torch.utils.tensorboard import SummaryWriter

        with reporting_os_errors(f"cannot write {folder}"):
            self._writer = SummaryWriter(str(folder), purge_step=steps + 1)
        self._schedule = spec.lr_schedule
        self._waiting: list[tuple[Step, float]] = []
        self._flushed_at = time.time()

    def add_step(self, step: Step) -> None:
        self._waiting.append((step, now := time.time()))
        if now - self._flushed_at >= FLUSH_SECONDS:
            self._flush()

    def add_metrics(self, metrics: Mapping[str, float], steps: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(f"eval/{name}", value, steps)

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        add = self._writer.add_scalar
        for step, when in self._waiting:
            add("train/loss", float(step.loss), step.index + 1, when)
            if self._schedule:
                add("train/lr_factor", step.lr_factor, step.index + 1)
            for name, term in step.losses.items():
                add(f"train/losses/{name}", float(term), step.index + 1, when)
            if step.grad_norm is not None:
                add("train/grad_norm", float(step.grad_norm), step.index + 1, when)
        if self._waiting:
            (last, when), samples = self._waiting[-1], sum(s.samples for s, _ in self._waiting)
            rate = samples / max(when - self._flushed_at, 1e-9)
            add("train/samples_per_second", rate, last.index + 1, when)
        self._writer.flush()
        self._waiting, self._flushed_at = [], time.time()
