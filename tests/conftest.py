import os
import sys
from pathlib import Path

import pytest

# Triton fixes its mode when it is imported, and torch may import it at any time.
os.environ["TRITON_INTERPRET"] = "1"
# So `auto` must mean the CPU, even on a machine with a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Tests run several ranks, and several tests, at once on few cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

GOLDEN = Path(__file__).parent / "golden"
PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/golden/")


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
