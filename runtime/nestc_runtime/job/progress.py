"""Shows training on standard error: a bar on a terminal, and otherwise a line now and then."""

import time
from collections.abc import Callable, Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from nestc_runtime.errors import printable
from nestc_runtime.training.trainer import Step

BAR_SECONDS = 0.1
LINE_SECONDS = 5.0


class EpochProgress:
    """Counts an epoch's steps and samples, and shows them."""

    def __init__(
        self,
        title: str,
        estimated_steps: int,
        console: Console,
        clock: Callable[[], float] = time.monotonic,
        done: int = 0,
        log: Callable[[Mapping[str, object]], None] = lambda figures: None,
    ) -> None:
        """`done` of the epoch's steps were taken earlier. `log` gets each line's figures."""
        self._log = log
        self._done = done
        self.steps = self.samples = 0
        self._last: Step | None = None
        self._title = printable(title)
        self._console = console
        self._clock = clock
        self._estimate = estimated_steps
        self._drawn_at = self._reported_at = self._first_at = self._last_at = clock()
        self._first_samples = self._reported_steps = 0
        columns = (
            TextColumn("{task.fields[title]}", markup=False),
            BarColumn(20),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(
            *columns, TimeRemainingColumn(), console=console, auto_refresh=False, transient=True
        )
        self._task = self._bar.add_task(
            "", total=estimated_steps, completed=done, title=self._title
        )

    @property
    def loss(self) -> float:
        """The last step's. Reading it waits for the device, so most steps' are never read."""
        return float(self._last.loss) if self._last else float("nan")

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()
        if error is None and self._reported_steps < self.steps:
            self._report(shown=True)

    def advance(self, step: Step) -> None:
        self._last, self._last_at = step, self._clock()
        self.steps += 1
        self.samples += step.samples
        if self.steps == 1:  # it compiles kernels and fills the pipeline, so the rate leaves it out
            self._first_at, self._first_samples = self._last_at, self.samples
        interactive = self._console.is_interactive
        if interactive and self._last_at - self._drawn_at >= BAR_SECONDS:
            self._drawn_at = self._last_at
            self._draw_bar()
        if self._last_at - self._reported_at >= LINE_SECONDS:
            self._report(shown=not interactive)

    def _draw_bar(self) -> None:
        total = max(self._estimate, (done := self._done + self.steps) + 1)
        self._bar.update(self._task, total=total, completed=done, description=self._figures())
        self._bar.refresh()

    def _report(self, shown: bool) -> None:
        assert self._last is not None
        self._reported_at = self._last_at
        self._log(
            {"step": self._last.index + 1, "loss": self.loss, "samples_per_second": self._rate}
        )
        if shown:
            self._reported_steps = self.steps
            self._console.out(f"{self._title}  {self._figures()}", highlight=False)

    @property
    def _rate(self) -> float | None:
        seconds = self._last_at - self._first_at
        return (self.samples - self._first_samples) / seconds if seconds else None

    def _figures(self) -> str:
        figures = f"step {self._done + self.steps:,}  loss {self.loss:.4f}"
        return figures if self._rate is None else f"{figures}  {self._rate:,.0f} samples/s"
