import warnings

import pytest

from nestc_runtime.errors import NestWarning


@pytest.fixture(autouse=True)
def no_warning_goes_unexpected():
    with warnings.catch_warnings():
        warnings.simplefilter("error", NestWarning)
        yield


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def write_parquet(write):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write_parquet(columns, name="data.parquet"):
        pq.write_table(pa.table(columns), path := write("", name))
        return path

    return write_parquet
