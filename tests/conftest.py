import gc
import os
import sys
from pathlib import Path

import pytest

# Tests run several ranks, and several tests, at once on few cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

ON_A_DEVICE = {"test_triton_parity.py", "test_on_device.py"}
GOLDEN = Path(__file__).parent / "golden"
PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/golden/")
    parser.addoption("--device", help="run only the parity and kernel tests, on cuda or npu")


def pytest_configure(config):
    if config.getoption("--device") in (None, "virtual"):
        # Triton fixes its mode when it is imported, and torch may import it at any time.
        os.environ["TRITON_INTERPRET"] = "1"
        # So `auto` must mean the CPU, even on a machine with a GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing makes millions of lasting objects, which every full collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_lasts():
    """So do the imports inside tests, and compiled kernels."""
    yield
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or libraries report their frozen objects as leaks


def pytest_ignore_collect(collection_path, config):
    """Importing another test might switch on Triton's interpreter for the whole process."""
    if config.getoption("--device") and collection_path.is_file():
        return collection_path.name not in ON_A_DEVICE or None
    return None


@pytest.fixture(scope="session")
def accelerator(request):
    """The name of the device that `--device` asks for."""
    return request.config.getoption("--device") or "virtual"


@pytest.fixture
def golden(request):
    """Compares a text with the file of that name in tests/golden/."""

    def compare(name, text):
        path = GOLDEN / name
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8"), "if intended, run with --update-golden"

    return compare


@pytest.fixture
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the KuaiRand and Criteo samples are not in ../shared/data")
    return PUBLIC_DATA
