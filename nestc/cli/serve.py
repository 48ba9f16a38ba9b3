import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nestc.cli.options import Device, ProgramFile, Settings, Trained, overrides
from nestc.cli.predict import trained_program
from nestc_runtime.errors import NestError
from nestc_runtime.serving import settings as serving

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0}
_BYTES = {"b": 1.0} | {
    f"{prefix}{binary}b": float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for binary, base in (("", 1000), ("i", 1024))
}


class Admit(StrEnum):
    AUTO = "auto"
    ALL = "all"


def _time(help: str) -> object:
    return Option(metavar="TIME", help=help)


def _size(help: str) -> object:
    return Option(metavar="SIZE", help=help)


def serve(
    file: ProgramFile,
    checkpoint: Trained,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 is any free one.")] = 8000,
    device: Device = "auto",
    budget: Annotated[str, _time("The P99 that a ranking should keep.")] = "50ms",
    cache: Annotated[str, _size("Memory for prefixes, on the device and the host.")] = "1GB",
    device_cache: Annotated[str | None, _size("How much of it the device may hold.")] = None,
    admit: Annotated[Admit, Option(help="Which signals: those at risk, or all.")] = Admit.AUTO,
    lifetime: Annotated[str, _time("How long an admitted prefix is reserved.")] = "10s",
    queue: Annotated[str, _time("A request that would wait longer gets 503.")] = "2s",
    no_cache: Annotated[bool, Option("--no-cache", help="Infer every request in full.")] = False,
    watch: Annotated[bool, Option("--watch", help="Take up each new checkpoint.")] = False,
    settings: Settings = None,
) -> None:
    """Answer requests for a trained program's outputs, in the Open Inference Protocol."""
    size = _bytes(cache, "--cache")
    asked = serving.Settings(
        checkpoint=str(checkpoint.expanduser()),
        host=host,
        port=port,
        device=device,
        budget=_seconds(budget, "--budget"),
        cache=0 if no_cache else size,
        device_cache=None if device_cache is None else _bytes(device_cache, "--device-cache"),
        admit_all=admit is Admit.ALL,
        lifetime=_seconds(lifetime, "--lifetime"),
        queue=_seconds(queue, "--queue"),
        watch=watch,
    )
    if not host.strip():  # a socket would take it for every interface
        raise typer.BadParameter("it is empty", param_hint="'--host'")
    if not all(map(importlib.util.find_spec, ("aiohttp", "prometheus_client"))):
        raise NestError("serving needs the extra `serve`: pip install 'nestc[serve]'")
    package = trained_program(file, overrides(settings), checkpoint)
    written = package.write(Path(tempfile.mkdtemp(prefix="nestc-")))
    arguments = map(str, (json.dumps(vars(asked)), written, Path.cwd(), file.resolve().parent))
    sys.stdout.flush()
    # The server takes this process's place, so it gets the signals, and keeps none of the compiler.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "nestc_runtime.serving", *arguments])


def _seconds(text: str, option: str) -> float:
    if seconds := _quantity(text, _SECONDS):
        return seconds
    raise typer.BadParameter(f"`{text}` is not a time such as 50ms or 2s", param_hint=f"'{option}'")


def _bytes(text: str, option: str) -> int:
    if (size := _quantity(text, _BYTES | {"": 1.0})) is not None:
        return int(size)
    problem = f"`{text}` is not a size such as 500MB or 2GiB"
    raise typer.BadParameter(problem, param_hint=f"'{option}'")


def _quantity(text: str, units: Mapping[str, float]) -> float | None:
    found = re.fullmatch(r"([0-9]{0,18}\.?[0-9]{1,18}) ?([a-z]*)", text.strip().lower())
    return float(found[1]) * units[found[2]] if found and found[2] in units else None
