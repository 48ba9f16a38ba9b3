"""The protocol's six endpoints and `/metrics`. Every error is `{"error": ...}`."""

import asyncio
import logging
import time
from http import HTTPStatus
from importlib.metadata import version

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from nestc_runtime.errors import BatchError, NestError
from nestc_runtime.serving.backlog import overloaded
from nestc_runtime.serving.protocol import (
    JSON_LENGTH,
    Refusal,
    Request,
    quoted,
    read_request,
    write_response,
)
from nestc_runtime.serving.runner import Outputs
from nestc_runtime.serving.scheduler import Scheduler
from nestc_runtime.serving.settings import BODY_BYTES, BODY_SECONDS, HELD_BYTES, KEY_BYTES
from nestc_runtime.serving.signature import Signature
from nestc_runtime.serving.trigger import Verdict

KEY = "Nestc-Key"
_log = logging.getLogger(__name__)


class Endpoints:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._metrics = scheduler, scheduler.metrics
        self._spec = scheduler.runner.spec
        self._signature = Signature(self._spec)
        self._held_bytes = 0
        self.in_flight = 0
        self.draining = False
        self.application = web.Application(middlewares=[self._guard])
        self.application.add_routes(
            [
                web.post("/v2/models/{model}/infer", self._infer),
                web.get("/v2/models/{model}/ready", self._model_ready),
                web.get("/v2/models/{model}", self._model_metadata),
                web.get("/v2/health/live", self._live),
                web.get("/v2/health/ready", self._ready),
                web.get("/v2", self._server_metadata),
                web.get("/metrics", self._report_metrics),
            ]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.in_flight += 1
        try:
            if (model := request.match_info.get("model", self._spec.name)) != self._spec.name:
                problem = f"there is no model {quoted(model)}; this server has `{self._spec.name}`"
                raise Refusal(problem, HTTPStatus.NOT_FOUND)
            response = await handler(request)
        except Exception as error:
            response = error_response(*_explain(error, request))
            self._metrics.errors.labels(response.status).inc()
        finally:
            self.in_flight -= 1
        if self.draining:
            response.force_close()
        return response

    async def _infer(self, http: web.Request) -> web.Response:
        start, body = time.perf_counter(), bytearray()
        self._scheduler.require_room()  # before any time is spent on the body
        try:
            await self._receive(http, body)
            request = read_request(body, http.headers.get(JSON_LENGTH), self._signature.datatypes)
            if request.prefill:
                return self._signal(_key(http), request)
            response = await self._rank(_key(http), request)
        finally:
            self._held_bytes -= len(body)
        self._metrics.seconds.observe(time.perf_counter() - start)
        return response

    async def _receive(self, http: web.Request, body: bytearray) -> None:
        _require_small(http.content_length or 0)
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in http.content.iter_any():
                _require_small(len(body) + len(chunk))
                if self._held_bytes + len(chunk) > HELD_BYTES:
                    raise overloaded(f"it holds {HELD_BYTES} bytes of requests")
                body += chunk
                self._held_bytes += len(chunk)

    def _signal(self, key: str | None, request: Request) -> web.Response:
        verdict = Verdict.OFF
        if self._scheduler.caches:
            sample = self._signature.columns(request, self._scheduler.histories.needs)
            if not key:
                raise Refusal(f"a `prefill` request needs the header {KEY}, which names its user")
            if sample.samples != 1:
                raise Refusal(f"a `prefill` request must have one sample, not {sample.samples}")
            verdict = self._scheduler.signal(key, sample)
        self._metrics.signals.labels(verdict).inc()
        step = self._scheduler.runner.step
        return self._respond(request, {}, admitted=verdict is Verdict.ADMITTED, step=step)

    async def _rank(self, key: str | None, request: Request) -> web.Response:
        ranking = self._scheduler.submit(key, self._signature.columns(request, self._spec.predict))
        outputs = await ranking.outputs
        for name, values in outputs.items():  # `predict` refuses these too, and JSON has no NaN
            if not np.isfinite(values).all():
                hint = "an input may be outside the range of a `log`, `sqrt` or division"
                raise Refusal(f"output `{name}` is not finite: {hint}")
        self._metrics.rankings.labels(ranking.cache).inc()
        return self._respond(
            request,
            outputs,
            cache=ranking.cache,
            cached_tokens=ranking.cached_tokens,
            late_tokens=ranking.late_tokens,
            step=ranking.step,
        )

    def _respond(self, request: Request, outputs: Outputs, **parameters: object) -> web.Response:
        body, json_length = write_response(self._spec.name, request, outputs, parameters)
        if json_length is None:
            return web.Response(body=body, content_type="application/json")
        headers = {JSON_LENGTH: str(json_length)}
        return web.Response(body=body, headers=headers, content_type="application/octet-stream")

    async def _live(self, http: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, http: web.Request) -> web.Response:
        self._require_ready()
        return web.json_response({"ready": True})

    async def _model_ready(self, http: web.Request) -> web.Response:
        self._require_ready()
        return web.json_response({"name": self._spec.name, "ready": True})

    def _require_ready(self) -> None:
        if self.draining:
            raise Refusal("the server is shutting down", HTTPStatus.SERVICE_UNAVAILABLE)

    async def _server_metadata(self, http: web.Request) -> web.Response:
        fields = {"name": "nestc", "version": version("nestc")}
        return web.json_response(fields | {"extensions": ["binary_tensor_data"]})

    async def _model_metadata(self, http: web.Request) -> web.Response:
        tensors = {"inputs": self._signature.inputs, "outputs": self._signature.outputs}
        return web.json_response({"name": self._spec.name, "platform": "nestc", **tensors})

    async def _report_metrics(self, http: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(self._metrics.registry), headers=headers)


def error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def _explain(error: Exception, http: web.Request) -> tuple[int, str]:
    match error:
        case Refusal():
            return error.status, str(error)
        case BatchError():
            return HTTPStatus.BAD_REQUEST, str(error)
        case web.HTTPException():
            return error.status, f"{error.reason.lower()}: {quoted(f'{http.method} {http.path}')}"
        case TimeoutError():
            return HTTPStatus.REQUEST_TIMEOUT, f"the body did not arrive in {BODY_SECONDS:g} s"
        case web.RequestPayloadError() | ConnectionError():
            return HTTPStatus.BAD_REQUEST, f"the body cannot be read: {quoted(str(error))}"
    _log.error("error: a request failed: %r", error)
    cause = str(error) if isinstance(error, NestError) else f"{type(error).__name__}: {error}"
    return HTTPStatus.INTERNAL_SERVER_ERROR, cause


def _require_small(size: int) -> None:
    if size > BODY_BYTES:
        problem = f"the body is too large: the size limit is {BODY_BYTES} bytes"
        raise Refusal(problem, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _key(http: web.Request) -> str | None:
    key = http.headers.get(KEY)
    if key and len(key.encode(errors="surrogateescape")) > KEY_BYTES:
        raise Refusal(f"the header {KEY} is longer than {KEY_BYTES} bytes")
    return key
