"""The options of `nestc train`, and which of them go together."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Option

from nestc.cli.options import DATA_HELP
from nestc.cli.output import show_note
from nestc_runtime.job.tasks import KEEP, Best

if TYPE_CHECKING:
    from nestc_dsl.program import Program

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_NEEDS = {
    "checkpoint": (
        *("save_every", "keep", "incremental", "resume_from"),
        *("restart_data", "new_only", "keep_best"),
    ),
    "data": ("new_only",),
    "keep_best": ("patience",),
}


def _in(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **settings)


Data = Annotated[
    list[str] | None,
    _in("Data", f"{DATA_HELP} Repeatable. Generated if left out.", metavar="PATH"),
]
Epochs = Annotated[int, _in("Data", "Passes over the data.", metavar="N", min=1)]
Shuffle = Annotated[bool, _in("Data", "Shuffle the rows, anew in each epoch.", "--shuffle")]
NewOnly = Annotated[
    bool, _in("Data", "Train once on each file that the run has not trained on.", "--new-only")
]
Follow = Annotated[bool, _in("Data", "The same, and then wait for more files.", "--follow")]
RestartData = Annotated[
    bool, _in("Data", "If the data has changed mid-epoch, begin it anew.", "--restart-data")
]
Eval = Annotated[
    list[str] | None,
    _in("Evaluation", "Data for the metrics. Repeatable.", "--eval", metavar="PATH"),
]
EvalEvery = Annotated[
    str | None, _in("Evaluation", "Steps (500) or time (30s, 10m, 2h).", metavar="PERIOD")
]
KeepBest = Annotated[
    str | None,
    _in("Evaluation", "Keep the best as DIR/best. Or min:METRIC, max:METRIC.", metavar="METRIC"),
]
Patience = Annotated[
    int | None,
    _in("Evaluation", "Stop after this many evaluations with no new best.", metavar="N", min=1),
]
Checkpoints = Annotated[
    Path | None, _in("Checkpoints", "Save here, and resume from what is here.", metavar="DIR")
]
SaveEvery = Annotated[
    str | None,
    _in("Checkpoints", "Steps or time. Else 10m, and after each epoch.", metavar="PERIOD"),
]
Keep = Annotated[
    int | None, _in("Checkpoints", f"How many to keep; {KEEP} if left out.", metavar="N", min=1)
]
Incremental = Annotated[
    bool, _in("Checkpoints", "After a whole save, save only what has changed.", "--incremental")
]
ResumeFrom = Annotated[
    int | None, _in("Checkpoints", "Roll the run back to this step, once.", metavar="STEP", min=0)
]
WarmStart = Annotated[
    Path | None,
    _in("Checkpoints", "Begin a new run from what fits of this checkpoint.", metavar="DIR"),
]
Log = Annotated[
    Path | None, _in("Reports", "Append settings, progress and metrics as JSON.", metavar="FILE")
]
TensorBoard = Annotated[
    Path | None, _in("Reports", "Log curves for TensorBoard here.", metavar="DIR")
]
Trace = Annotated[
    Path | None, _in("Reports", "The last steps' timeline: .html, .svg or .json.", metavar="OUT")
]
Seed = Annotated[int, Option(metavar="N", min=0, help="Decides all that is random in the run.")]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", min=0.001, help="When a silent rank is lost; 1800 if left out."),
]


def check_together(given: Mapping[str, object]) -> None:
    """`given` has the command's arguments, by name."""
    named = {name for name, value in given.items() if value is not None and value is not False}
    by_file = "follow" if "follow" in named else "new_only"
    for needed, names in _NEEDS.items():
        for name in (by_file if name == "new_only" else name for name in names):
            if name in named and needed not in named:
                raise _wrong(name, f"it needs {_flag(needed)}")
    if by_file in named:
        for name in named & ({"patience"} if given["epochs"] == 1 else {"patience", "epochs"}):
            raise _wrong(name, f"{_flag(by_file)} trains on each file exactly once")
    if "data" in named and "held_out" not in named:
        for name in sorted(named & {"eval_every", "keep_best"}):
            raise _wrong(name, "it needs --eval")


def period(name: str, text: str | None) -> tuple[int | None, float | None]:
    """In steps, or else in seconds."""
    if text is None:
        return None, None
    found = re.fullmatch(r"([0-9]+)|([0-9]*\.?[0-9]+) ?([smh])", text.strip())
    if not found or not float(found[1] or found[2]):
        problem = f"`{text}` is neither a number of steps nor a time such as 30s, 10m or 2h"
        raise _wrong(name, problem)
    return (int(found[1]), None) if found[1] else (None, float(found[2]) * _SECONDS[found[3]])


def best_metric(text: str, program: "Program") -> tuple[str, Best]:
    """The metric that `--keep-best` names, and which of its values are the best."""
    from nestc_dsl.errors import nearest
    from nestc_dsl.operations import OPERATIONS

    kinds = {metric.name: metric.node.op for metric in program.metrics}
    direction, _, name = text.rpartition(":")
    if direction not in ("", "min", "max"):
        raise _wrong("keep_best", f"`{text}` is not METRIC, min:METRIC or max:METRIC")
    if name not in kinds:
        hint = nearest(name, kinds) or "add a line `metric NAME = auc(...)`"
        raise _wrong("keep_best", f"the program has no metric `{name}`; {hint}")
    best = cast(Best, direction) or OPERATIONS[kinds[name]].best
    if best is None:
        show_note(f"the lowest `{name}` is taken to be the best; if not, say max:{name}")
    return name, best or "min"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _wrong(name: str, problem: str) -> typer.BadParameter:
    return typer.BadParameter(problem, param_hint=f"'{_flag(name)}'")
