"""`s3://`, against a stand-in on loopback that knows HEAD, ranged GET and listing."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from nestc_runtime.data.files import data_path, find_files
from nestc_runtime.errors import DataError
from nestc_runtime.spec import Input
from tests.support.data_files import read_rows

INPUTS = Input("user", "id"), Input("day", "id")


def handler_for(root):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            url = urlsplit(self.path)
            path, query = root / unquote(url.path).strip("/"), parse_qs(url.query)
            if path.is_file() and not url.path.endswith("/"):
                first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
                body = path.read_bytes()
                part = body[int(first) : int(last) + 1 if last else None]
                span = f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"
                self.answer(206 if last else 200, part, {"Content-Range": span})
            elif path.parent == root and path.is_dir():
                self.answer(200, self.listing(path, query.get("prefix", [""])[0]).encode(), {})
            else:
                self.answer(404, b"", {})

        do_HEAD = do_GET

        def listing(self, bucket, prefix):
            files = {str(p.relative_to(bucket)): p for p in bucket.rglob("*") if p.is_file()}
            found = [
                f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size></Contents>"
                for key, path in files.items()
                if key.startswith(prefix)
            ]
            count = f"<KeyCount>{len(found)}</KeyCount>"
            return f"<ListBucketResult>{count}{''.join(found)}</ListBucketResult>"

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    return Handler


@pytest.fixture
def s3(tmp_path, monkeypatch, write, write_parquet):
    """Makes the URL of a path. It spells out the endpoint, region and keys, so none is sought."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    write_parquet({"user": [1, 2]}, "bucket/logs/day=1/part-0.parquet")
    write("user\n3\n", "bucket/logs/day=2/part-0.csv")
    write("user\n9\n", "bucket/logs/_temporary/day=3/part-0.csv")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_for(tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
        yield lambda path: f"s3://key:secret@bucket/{path}?{options}"
        server.shutdown()


def test_a_folder_a_file_and_a_glob(s3):
    assert read_rows(s3("logs"), INPUTS) == [(1, 1), (2, 1), (3, 2)]
    assert read_rows(s3("logs/day=1/part-0.parquet"), INPUTS) == [(1, 1), (2, 1)]
    assert read_rows(s3("logs/**/*.csv"), INPUTS) == [(3, 2)]


def test_another_rank_finds_a_file_by_its_name(s3, write):
    write("user\n4\n", "bucket/logs/day=4/a b%20c.csv")
    files = find_files(s3("logs"))
    assert [data_path(os.fspath(file)) for file in files] == list(files)
    assert read_rows(files[1:], INPUTS) == [(3, 2), (4, 4)]


def test_messages_name_the_url_without_its_keys(s3):
    with pytest.raises(DataError, match=r"^s3://bucket/none: no such file or folder$"):
        read_rows(s3("none"), INPUTS)
    with pytest.raises(DataError, match=r"^s3://bucket/logs/day=1/part-0.parquet: .*no column `y`"):
        read_rows(s3("logs"), [Input("y", "id")])


def test_other_schemes(write, tmp_path):
    write("user\n3\n", "day=2/part-0.csv")
    assert read_rows(tmp_path.as_uri(), INPUTS) == [(3, 2)]
    with pytest.raises(DataError, match="nothing://a/b: pyarrow cannot reach it"):
        read_rows("nothing://a/b", INPUTS)
