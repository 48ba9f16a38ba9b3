"""Servers on loopback: in a thread of the test's own process, or as `nestc serve` processes."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from nestc_runtime.serving.server import Server
from nestc_runtime.serving.settings import Settings
from tests.support.ranks import build

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Trained:
    """A program, a checkpoint of it, and the trainer whose `predict` a server must equal."""

    def __init__(self, text, folder, seed=0):
        self.package, self.checkpoint, self.file = build(text), folder / "run", folder / "it.nest"
        self.trainer = self.package.Trainer(seed=seed)
        self.trainer.save(self.checkpoint)
        self.file.write_text(text)

    def predict(self, batch):
        return next(iter(self.trainer.predict([batch])))


@dataclass
class Answer:
    outputs: dict
    parameters: dict

    @property
    def cache(self):
        return self.parameters["cache"], self.parameters["cached_tokens"]


class Client:
    def __init__(self, url, model="ranker"):
        self.url, self.model = url, model

    def connect(self):
        return triton.InferenceServerClient(self.url.removeprefix("http://"))

    def infer(self, inputs, key=None, binary=True, outputs=("click",), **options):
        tensors = [
            triton.InferInput(
                name, list(values.shape), np_to_triton_dtype(values.dtype)
            ).set_data_from_numpy(values, binary)
            for name, values in inputs.items()
        ]
        asked = [triton.InferRequestedOutput(name, binary) for name in outputs] or None
        headers = {} if key is None else {"Nestc-Key": key}
        with self.connect() as client:
            result = client.infer(self.model, tensors, outputs=asked, headers=headers, **options)
        response = result.get_response()
        found = {each["name"]: result.as_numpy(each["name"]) for each in response["outputs"]}
        return Answer(found, response["parameters"])

    def signal(self, inputs, key, binary=True):
        prefix = {name: x for name, x in inputs.items() if name not in ("candidates", "now")}
        answer = self.infer(prefix, key, binary, outputs=(), parameters={"prefill": True})
        assert answer.outputs == {}
        return answer.parameters["admitted"]

    def post(self, body, headers=None, path=None):
        """The status and the JSON of any request. With no body, it is a GET."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        path = path or f"/v2/models/{self.model}/infer"
        request = urllib.request.Request(self.url + path, data, headers or {})
        try:
            with _DIRECT.open(request, timeout=60) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def metrics_text(self):
        with _DIRECT.open(f"{self.url}/metrics", timeout=60) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        samples = (
            x for f in text_string_to_metric_families(self.metrics_text()) for x in f.samples
        )
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )


def as_json(inputs, **fields):
    tensors = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(values.dtype),
            "shape": list(values.shape),
            "data": np.ravel(values).tolist(),
        }
        for name, values in inputs.items()
    ]
    return {"inputs": tensors, **fields}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def served(trained, **settings):
    """A client of a server in this process. Its `scheduler` is the server's."""
    options = Settings(str(trained.checkpoint), **{"port": 0, **settings})
    server = Server(trained.package.__name__, options)
    loop, stop, url = asyncio.new_event_loop(), asyncio.Event(), Future()
    with ThreadPoolExecutor(1) as thread, closing(loop):
        running = thread.submit(loop.run_until_complete, server.run(stop, url.set_result))
        try:
            wait([running, url], return_when=FIRST_COMPLETED)
            client = Client(url.result(0), trained.trainer.spec.name)
            client.scheduler = server.scheduler
            yield client
        finally:
            loop.call_soon_threadsafe(stop.set)
            running.result()


class Gate:
    """Holds the runner's thread at the start of each piece of work, and records what they were."""

    def __init__(self, scheduler):
        self.pieces, self._open = [], threading.Event()
        for name in ("predict", "rank", "extend", "spill"):
            setattr(scheduler.runner, name, self._held(name, getattr(scheduler.runner, name)))

    def _held(self, name, work):
        def held(*arguments):
            self.pieces.append((name, *arguments))
            assert self._open.wait(60)
            return work(*arguments)

        return held

    def open(self):
        self._open.set()

    @property
    def names(self):
        return [name for name, *_ in self.pieces]


@contextmanager
def processes(trained, count, *options):
    """So many `nestc serve` commands, as pairs of a process and its client."""
    command = [sys.executable, "-m", "nestc", "serve", trained.file, "--port", "0"]
    command += ["--checkpoint", trained.checkpoint, *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [subprocess.Popen(command, **pipes) for _ in range(count)]
    try:
        urls = [re.search(r"http://\S+", each.stdout.readline()) for each in started]
        assert all(urls), started[urls.index(None)].communicate()[1]
        yield [(each, Client(url[0])) for each, url in zip(started, urls, strict=True)]
    finally:
        for each in started:
            each.terminate()
        for each in started:
            try:
                each.wait(40)
            finally:
                each.kill()
                each.stdout.close()
                each.stderr.close()
