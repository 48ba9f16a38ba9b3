import pytest


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("NESTC_DISK", str(tmp_path / "disk"))
    return tmp_path / "disk"
