"""The protocol's endpoints, and what a client is told of its mistakes."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Share
from nestc_runtime.serving.protocol import JSON_LENGTH
from nestc_runtime.serving.settings import BODY_BYTES, REQUEST_VALUES
from tests.support.rankers import CANDIDATES, ITEMS, sample
from tests.support.servers import Gate, Trained, as_json, eventually, served

CLICKS = """
pipeline clicks
input user   : id(hash = 20)
input tags   : ids(max = 3, hash = 20)
input price  : float(missing = 1)
input counts : floats(2)
input label  : float
table rows (rows = 20, dim = 4, init = normal(std = 1))
graph { logit = linear(concat(rows[user], sum(rows[tags]), log(price), counts), 2) }
loss   mse(logit, 0); loss mse(label, price)
output click   = sigmoid(logit)
output by_tag  = rows[tags]
output similar = top_k(rows[user], rows, 3)
"""


@pytest.fixture(scope="module")
def client(ranker_of):
    with served(ranker_of()) as client:
        yield client


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    trained = Trained(CLICKS, tmp_path_factory.mktemp("clicks"))
    with served(trained, budget=100) as client:
        yield trained, client


def test_health_and_metadata(clicks):
    with clicks[1].connect() as triton:
        assert triton.is_server_live() and triton.is_server_ready()
        assert triton.is_model_ready("clicks") and not triton.is_model_ready("other")
        assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
        model = triton.get_model_metadata("clicks")
    assert [tuple(each.values()) for each in model["inputs"] + model["outputs"]] == [
        ("user", "INT64", [-1]),
        ("tags", "INT64", [-1]),
        ("tags.lengths", "INT64", [-1]),
        ("price", "FP32", [-1]),
        ("counts", "FP32", [-1, 2]),
        ("click", "FP32", [-1, 2]),
        ("by_tag", "FP32", [-1, 4]),
        ("by_tag.lengths", "INT64", [-1]),
        ("similar", "INT64", [-1, 3]),
    ]


@pytest.mark.parametrize("binary", [True, False])
def test_any_program_is_served_and_text_is_hashed_as_in_a_file(clicks, binary, tmp_path):
    trained, client = clicks
    rows = ["user,tags,price,counts", "zoë,a b,2,1 2", "17,,,3 4", ",c,0.5,5 6"]
    (tmp_path / "rows.csv").write_text("\n".join(rows), encoding="utf-8")
    spec = trained.trainer.spec
    data = FileData(str(tmp_path / "rows.csv"), spec.inputs, spec.inputs_of(spec.predict), Share(8))
    expected = trained.predict(next(iter(data.batches())))
    inputs = {
        "user": np.array(["zoe\u0308", "17", ""], object),
        "tags": np.array(["a", "b", "c"], object),
        "tags.lengths": np.array([2, 0, 1]),
        "price": np.array([2, np.nan if binary else 1, 0.5], np.float32),
        "counts": np.arange(1, 7, dtype=np.float32).reshape(3, 2),
    }
    names = ("by_tag.lengths", "click", "by_tag", "similar")
    answer = client.infer(inputs, "ann", binary, outputs=names)
    found = {name: torch.from_numpy(x.copy()) for name, x in answer.outputs.items()}
    found["by_tag"] = found["by_tag"], found.pop("by_tag.lengths")
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=1e-5)
    assert answer.cache == ("off", 0)


def test_a_request_that_the_model_cannot_compute_fails_alone(clicks, monkeypatch):
    client, one = clicks[1], np.array([1])
    inputs = {"user": one, "tags": one, "counts": np.ones((1, 2), np.float32)}
    runner, predict = client.scheduler.runner, client.scheduler.runner.predict

    def failing(requests):
        if any(each.floats["price"][0, 0] == 13 for each in requests):
            raise RuntimeError("unlucky")
        return predict(requests)

    monkeypatch.setattr(runner, "predict", failing)
    gate = Gate(client.scheduler)
    with ThreadPoolExecutor(5) as pool:
        bodies = [as_json(inputs | {"price": np.float32([x])}) for x in (1, 2, 13, -1, 2)]
        answers = [pool.submit(client.post, bodies[0])]
        eventually(lambda: gate.pieces)
        answers += [pool.submit(client.post, body) for body in bodies[1:]]
        eventually(lambda: client.metric("nestc_queue_requests") == 5)
        gate.open()
    statuses, answers = zip(*(each.result() for each in answers), strict=True)
    assert statuses == (200, 200, 500, 400, 200)
    assert "unlucky" in answers[2]["error"] and "`click` is not finite" in answers[3]["error"]
    assert len(gate.pieces[1][1]) == 4


def changed(name, **fields):
    body = as_json(sample(4))
    next(each for each in body["inputs"] if each["name"] == name).update(fields)
    return body


def given(**inputs):
    return as_json(sample(4) | {name.replace("_", "."): np.array(x) for name, x in inputs.items()})


def without(name, **fields):
    return as_json({key: x for key, x in sample(4).items() if key != name}, **fields)


MISTAKES = [
    (changed("history", data=None), "`data` of input `history`"),
    (changed("history", datatype="FP32"), "`history` must have the datatype INT64, not `FP32`"),
    (changed("history", datatype="BYTES"), "`history` must have the datatype INT64"),
    (changed("history", shape=[5]), "`history` has the shape [5], but 4 values"),
    (changed("history", shape=[2, 2]), "`history` must be flat"),
    (changed("history", shape=[-4]), "`history` cannot have the shape"),
    (changed("history", shape=[2**40, 0]), "`history` cannot have the shape"),
    (changed("history", data=[1, 2, 3, 1.5]), "`history` has the datatype INT64, but holds `1.5`"),
    (changed("history", data=[1, 2, 3, True]), "`history` has the datatype INT64, but holds"),
    (changed("history", data=[1, 2, 3, 2**63]), "`history` holds a number that is too large"),
    (changed("history", parameters={"binary_data_size": 32}), "`history` has a binary_data_size"),
    (changed("history", parameters={"shared_memory_region": "a"}), "not supported"),
    (given(histroy=[1]), "no input `histroy`; its inputs are `history`"),
    (given(labels=[1]), "no input `labels`"),
    (without("actions"), "no input `actions`"),
    (given(history=[1, 2, 3, ITEMS]), f"`history` has id {ITEMS}"),
    (given(candidates=[-1]), "`candidates` has id -1"),
    (given(actions=[0, 1]), "`history` and `actions` are combined token by token"),
    (given(history_lengths=[3]), "`history` has 4 values, but lengths that sum to 3"),
    (given(history_lengths=[5, -1]), "`history` has lengths outside"),
    (given(history_lengths=[2, 2]), "`history` has 2 samples, but `actions` has 1"),
    (
        given(candidates=[1] * (CANDIDATES + 1)),
        "`candidates` has a list of 13, but its `max` is 12",
    ),
    ({"inputs": as_json(sample(4))["inputs"] * 2}, "`history` is given twice"),
    (as_json(sample(4), outputs=[{"name": "clock"}]), "no output `clock`"),
    (as_json(sample(4), id=7), "`id` of the request must be a string"),
    (as_json(sample(4), parameters={"prefill": "yes"}), "`prefill` of the request"),
    (without("candidates", parameters={"prefill": True}), "needs the header Nestc-Key"),
    (without("history", parameters={"prefill": True}), "no input `history`"),
    ({"inputs": [3]}, "each of `inputs` must be an object"),
    ({}, "`inputs` of the request must be an array"),
    (b"[]", "must be a JSON object"),
    (b'{"inputs": [', "not valid JSON"),
    (b"\xff\xfe\x00", "not valid JSON"),
    (b"[" * 100_000, "not valid JSON"),
    (b"", "not valid JSON"),
]


@pytest.mark.parametrize(("body", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_is_named(client, body, cause):
    status, answer = client.post(body)
    assert status == 400
    assert cause in answer["error"]


@pytest.mark.parametrize("length", ["9", "99999", "-1", "many"])
def test_a_stale_length_of_the_json_is_named(client, length):
    status, answer = client.post(as_json(sample(4)), {JSON_LENGTH: length})
    assert status == 400
    assert JSON_LENGTH in answer["error"]


def test_binary_data_must_fill_the_body_exactly(client):
    def post(size, data):
        text = json.dumps(changed("history", parameters={"binary_data_size": size})).encode()
        return client.post(text + data, {JSON_LENGTH: str(len(text))})[1].get("error")

    assert post(32, bytes(32)) is None
    assert "`history` has a binary_data_size of `32`, but 31 bytes" in post(32, bytes(31))
    assert "1 bytes that no input" in post(32, bytes(33))
    assert "`history` has 31 bytes" in post(31, bytes(31))


def test_too_much_is_refused_with_the_limit(client):
    def head(size):
        with socket.create_connection(("127.0.0.1", int(client.url.rpartition(":")[2]))) as link:
            link.sendall(
                f"POST /v2/models/ranker/infer HTTP/1.1\r\nHost: a\r\n{size}\r\n\r\n".encode()
            )
            return link.recv(4096).decode()

    refused = head(f"Content-Length: {BODY_BYTES + 1}")  # before any of it is sent
    assert " 413 " in refused and str(BODY_BYTES) in refused
    assert '{"error": "the request cannot be read' in head("Content-Length: many")
    zipped = {"Content-Encoding": "gzip"}
    assert client.post(gzip.compress(bytes(BODY_BYTES + 1), 1), zipped)[0] == 413
    assert client.post(b"not gzip", zipped)[0] == 400
    assert client.post(gzip.compress(json.dumps(given()).encode()), zipped)[0] == 200
    assert "Nestc-Key is longer" in client.post(given(), {"Nestc-Key": "k" * 257})[1]["error"]
    empty = {name: np.zeros(0, np.int64) for name in sample(0)}
    lengths = {f"{name}.lengths": np.zeros(REQUEST_VALUES + 1, np.int64) for name in empty}
    with pytest.raises(InferenceServerException, match=f"413.*the limit is {REQUEST_VALUES}"):
        client.infer(empty | lengths)


def test_aiohttps_own_errors_are_json_too(client):
    assert client.post(None, path="/v2/other") == (404, {"error": "not found: `GET /v2/other`"})
    assert client.post(None)[0] == 405
    status, answer = client.post(given(), path="/v2/models/other/infer")
    assert (status, answer) == (
        404,
        {"error": "there is no model `other`; this server has `ranker`"},
    )


def test_a_clients_text_is_echoed_as_text_and_reaches_no_log_or_metric(client, caplog):
    text = 'MARK"} 1\n\x1b[2J<b>\ud800'
    headers = {"Nestc-Key": 'MARK"} é'}
    assert client.post(as_json(sample(4), id=text), headers)[1]["id"] == text
    error = client.post(as_json({text * 99: np.array([1])}), headers)[1]["error"]
    assert error.isprintable() and len(error) < 400
    client.post(None, path="/v2/models/MARK%0A")
    assert "MARK" not in client.metrics_text() + caplog.text
    assert client.metric("nestc_errors_total", status="400") > 0
