"""`nestc serve` as a command, alone and behind HAProxy."""

import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from nestc.cli import app
from nestc_runtime.errors import NestError
from tests.support.rankers import sample
from tests.support.servers import Client, as_json, eventually, processes, served

HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
CONFIGURATION = Path(__file__).parents[2] / "examples" / "haproxy.cfg"


@contextmanager
def haproxy(clients, folder):
    """The shipped configuration, with only its addresses changed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        text = CONFIGURATION.read_text().replace("127.0.0.1:8000", f"fd@{listener.fileno()}")
        for port, client in enumerate(clients, 8001):
            text = text.replace(f"127.0.0.1:{port} ", f"{client.url.removeprefix('http://')} ")
        (folder / "haproxy.cfg").write_text(text)
        command = [HAPROXY, "-db", "-q", "-f", folder / "haproxy.cfg"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
            finally:
                process.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not HAPROXY, reason="HAProxy is not installed: apt-get install haproxy")
def test_behind_haproxy_signals_hit_and_a_killed_server_loses_only_what_it_held(ranker, tmp_path):
    threads, requests = 4, [sample(40, seed=seed) for seed in range(10)]
    with (
        processes(ranker, 2, "--admit", "all") as servers,
        haproxy([client for _, client in servers], tmp_path) as router,
        ThreadPoolExecutor(threads) as pool,
    ):
        halfway = threading.Event()

        def visit(number):
            if number == 300:
                halfway.set()
            try:
                router.signal(requests[number % 10], f"user {number}")
                return router.infer(requests[number % 10], f"user {number}")
            except InferenceServerException:
                return None

        before = list(pool.map(visit, range(200)))
        assert [answer.cache for answer in before] == [("hit", 40)] * 200
        assert all(client.metric("nestc_rankings_total") > 40 for _, client in servers)

        during = pool.map(visit, range(200, 400))
        assert halfway.wait(60)
        servers[0][0].kill()
        during = list(during)
    assert during.count(None) <= threads
    for number, answer in enumerate(before + during):
        if answer:
            ranker.check(answer, requests[number % 10])


@pytest.mark.slow
def test_sigterm_drains_and_leaves_nothing_behind(ranker, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    body = json.dumps(as_json(sample(20))).encode()
    with processes(ranker, 1, "--no-cache") as [(process, client)]:
        address = "127.0.0.1", int(client.url.rpartition(":")[2])

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(address)

        with socket.create_connection(address) as link:
            head = (
                f"POST /v2/models/ranker/infer HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
            )
            link.sendall(f"{head}\r\n\r\n".encode() + body[:9])
            assert client.infer(sample(20), "ann").cache == ("off", 0)
            process.terminate()
            eventually(is_closed)
            link.sendall(body[9:])
            assert b'"cache": "off"' in link.makefile("rb").read()
        assert process.wait(40) == 0
        assert process.stderr.read() == ""
    assert not list(tmp_path.glob("nestc-*"))


def test_a_port_that_is_taken_is_named(ranker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(NestError, match=f"cannot listen on 127.0.0.1, port {port}"):
            served(ranker, port=port).__enter__()


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--budget 50", 2, "`50` is not a time such as 50ms"),
        ("--budget 0ms", 2, "`0ms` is not a time"),
        ("--cache lots", 2, "`lots` is not a size"),
        ("--admit some", 2, "--admit"),
        ("--port 70000", 2, "--port"),
        ("--checkpoint nowhere", 1, "there is no such folder"),
    ],
)
def test_a_wrong_option_is_named_before_any_server_starts(ranker, capfd, options, status, cause):
    line = ["serve", str(ranker.file), "--checkpoint", "nowhere", *options.split()]
    assert app.run(line) == status
    assert cause in capfd.readouterr().err
