import platform
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import typer

from nestc.cli.launch import local_ranks, run_job
from nestc.cli.options import AsJson, Device, Ranks
from nestc.cli.output import show
from nestc_runtime.errors import NestError
from nestc_runtime.job.folder import Report
from nestc_runtime.job.tasks import Diagnosis

_PACKAGES = ("nestc", "torch", "triton", "torch-npu", "triton-ascend", "numba", "numpy", "pyarrow")
_PROGRAM = """\
pipeline doctor

input user  : id
input seen  : ids(max = 3)
input click : float

table users (rows = 40, dim = 16, init = normal(std = 0.5))
table items (rows = 40, dim = 6, init = normal(std = 0.5), store = device)

graph {
  logit = mlp(concat(users[user], sum(items[seen])), [8, 1])
}

loss bce(logit, click)

train { batch = 16, sparse = rowwise_adagrad(lr = 0.1, eps = 0.01), dense = sgd(lr = 0.1) }
schedule { lookahead = 1, micro_batches = 2 }
"""


def doctor(device: Device = "auto", ranks: Ranks = None, as_json: AsJson = False) -> None:
    """Show versions and devices, and test the collectives, the kernels and a few steps."""
    from nestc.compiler import compile_program
    from nestc_dsl import parse

    processes, package = local_ranks(ranks), compile_program(parse(_PROGRAM))
    try:
        report = run_job(Path(__file__), package, Diagnosis(), processes, device)
    except NestError as error:  # the versions matter most when torch cannot even start
        advice = "install one torch, and only the torch-npu or Triton that goes with it"
        failed = {"name": "start", "ok": False, "detail": str(error), "advice": advice}
        report = {"ranks": processes, "devices": [], "checks": [failed], "advice": []}
    if report is not None:
        report = {"ok": all(c["ok"] for c in report["checks"]), "versions": _versions()} | report
        show("\n".join(_lines(report)), report, as_json)
        if not report["ok"]:
            raise typer.Exit(1)


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _lines(report: Report) -> Iterator[str]:
    yield _line("versions", ", ".join(map(" ".join, report["versions"].items())))
    yield from (_line("found", device) for device in report["devices"])
    for check in report["checks"]:
        yield _line(check["name"], f"{'ok' if check['ok'] else 'FAILED'}: {check['detail']}")
        if not check["ok"]:
            yield _line("help", check["advice"])
    yield from (_line("note", advice) for advice in report["advice"])


def _line(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"{label:13}", subsequent_indent=" " * 13)
