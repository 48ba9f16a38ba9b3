"""A server's life: it loads, listens, takes up new checkpoints, and drains."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from nestc_runtime.checkpoints.reading import Checkpoint, open_checkpoint
from nestc_runtime.devices import open_device
from nestc_runtime.errors import NestError
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.serving.endpoints import Endpoints, error_response
from nestc_runtime.serving.protocol import quoted
from nestc_runtime.serving.runner import Runner
from nestc_runtime.serving.scheduler import Scheduler
from nestc_runtime.serving.settings import DRAIN_SECONDS, WATCH_SECONDS, Settings
from nestc_runtime.serving.timings import Timings

_BACKLOG = 1024  # connections that wait to be accepted
_POLL_SECONDS = 0.01
_PATIENCE = 6  # a checkpoint that cannot be loaded is tried again this many times less often
_log = logging.getLogger(__name__)


class Server:
    """Serves the importable package of that name. Making one loads and times the model."""

    def __init__(self, package: str, settings: Settings) -> None:
        self._settings = settings
        self._thread: Executor = ThreadPoolExecutor(1, "nestc-model")
        device = self._thread.submit(open_device, settings.device, 0).result()
        self._load = partial(Runner, LoadedPackage.named(package, device.kernels), device)
        runner = self._thread.submit(self._load, Path(settings.checkpoint)).result()
        cached = bool(settings.cache and runner.spec.prefixes)
        timings = self._thread.submit(Timings, runner, cached).result()
        self.scheduler = Scheduler(runner, self._thread, timings, settings)

    async def run(self, stop: asyncio.Event, announce: Callable[[str], object]) -> None:
        """Tells `announce` its URL, and serves until `stop`. It then answers what is in flight."""
        endpoints = Endpoints(self.scheduler)
        application = web.AppRunner(
            endpoints.application, handler_cancellation=True, shutdown_timeout=1
        )
        await application.setup()
        listener = await self._listen(application)
        async with asyncio.TaskGroup() as group:
            jobs = [self.scheduler.run(), *([self._watch()] if self._settings.watch else [])]
            tasks = [group.create_task(job) for job in jobs]
            host, port = listener.sockets[0].getsockname()[:2]
            announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            await stop.wait()
            listener.close()
            await _drain(endpoints)
            await application.cleanup()
            for task in tasks:
                task.cancel()
        self._thread.shutdown()

    async def _listen(self, application: web.AppRunner) -> asyncio.Server:
        loop, host, port = asyncio.get_running_loop(), self._settings.host, self._settings.port
        assert application.server is not None
        connection = partial(_Connection, application.server, loop=loop)
        try:
            return await loop.create_server(connection, host, port, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            raise NestError(f"cannot listen on {host}, port {port}: {error}") from error

    async def _watch(self) -> None:
        """It goes by checksums, since after a rollback step numbers recur."""
        scheduler, complaint = self.scheduler, None
        while True:
            await asyncio.sleep(WATCH_SECONDS * (_PATIENCE if complaint else 1))
            try:
                newest = await asyncio.to_thread(open_checkpoint, Path(self._settings.checkpoint))
                if newest.manifest.sha256 != scheduler.runner.checkpoint.manifest.sha256:
                    await self._take_up(newest)
                complaint = None
            except (NestError, OSError) as error:
                if complaint != (complaint := str(error)):
                    _log.warning("warning: staying at step %d: %s", scheduler.runner.step, error)

    async def _take_up(self, newest: Checkpoint) -> None:
        """A whole checkpoint is loaded beside the old weights, which answer in the meantime."""
        if await asyncio.to_thread(self.scheduler.runner.can_catch_up, newest):
            await self.scheduler.replace(partial(self.scheduler.runner.catch_up, newest))
        else:
            runner = await asyncio.to_thread(self._load, newest.folder)
            await self.scheduler.replace(lambda: runner)
        _log.info("took up step %d, from %s", self.scheduler.runner.step, newest.folder)


async def _drain(endpoints: Endpoints) -> None:
    endpoints.draining = True
    deadline = time.monotonic() + DRAIN_SECONDS
    await asyncio.sleep(10 * _POLL_SECONDS)  # for requests that are sent, but not yet read
    while endpoints.in_flight and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)


class _Connection(web.RequestHandler):
    """aiohttp would answer broken HTTP in plain text, and log the client's bytes."""

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = HTTPStatus.INTERNAL_SERVER_ERROR,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.Response:
        response = error_response(status, f"the request cannot be read: {quoted(message or exc)}")
        response.force_close()
        return response

    def log_exception(self, *args: object, **kw: object) -> None:
        """Only a client's faults come here: the endpoints report their own."""
