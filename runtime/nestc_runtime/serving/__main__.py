"""The process that `nestc serve` becomes: `python -m nestc_runtime.serving SETTINGS PACKAGE ...`.

PACKAGE is a generated package, alone in a temporary folder that this process removes. Any further
arguments are folders where the program's `module(...)` may be.
"""

import asyncio
import gc
import json
import logging
import shutil
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nestc_runtime.core.importing import import_package
from nestc_runtime.errors import NestError
from nestc_runtime.serving.settings import Settings

if TYPE_CHECKING:
    from nestc_runtime.serving.server import Server

_SIGNALS = signal.SIGINT, signal.SIGTERM
_log = logging.getLogger("nestc_runtime.serving")


def main(settings: Settings, package: Path, module_folders: Sequence[str]) -> int:
    _log.addHandler(logging.StreamHandler())
    _log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        for number in _SIGNALS:
            signal.signal(number, lambda *_: sys.exit("error: stopped before it could serve"))
        from nestc_runtime.serving.server import Server  # this takes seconds

        name = import_package(package).__name__
        sys.path[:0] = module_folders
        server = Server(name, settings)
        gc.collect()
        gc.freeze()  # or a full collection would walk all of torch, in the middle of a request
        asyncio.run(_serve(server))
    except NestError as error:
        _log.error("error: %s", error)
        return 1
    finally:
        gc.unfreeze()  # or libraries report their frozen objects as leaks
        shutil.rmtree(package.parent, ignore_errors=True)
    return 0


async def _serve(server: "Server") -> None:
    stop, scheduler = asyncio.Event(), server.scheduler
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    def announce(url: str) -> None:
        model = f"`{scheduler.runner.spec.name}` at step {scheduler.runner.step}"
        cache = "with" if scheduler.caches else "without"
        print(f"serving {model}, {cache} a prefix cache, on {url}", flush=True)

    await server.run(stop, announce)


if __name__ == "__main__":
    sys.exit(main(Settings(**json.loads(sys.argv[1])), Path(sys.argv[2]), sys.argv[3:]))
